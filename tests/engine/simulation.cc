#include "engine/simulation.h"

#include <algorithm>
#include <utility>

#include "ops/layer/moe.h"
#include "ops/speculate/accept.h"
#include "ops/speculate/trim_trees.h"
#include "ops/team.h"

namespace forerun {
namespace {

Limits limits_of(const Machine& machine, const SimulatedDrafter& drafter, int batch, std::optional<int> nodes,
                 int context) {
  Limits limits{
      batch, context + 20'000, batch * context, 0, {nodes.value_or(kMaxNodes), std::max(1024, 4 * batch)}};
  // The controller is told half of the drafter's true cost.
  limits.drafts.drafter = {.max_depth = 8,
                           .usual_depth = 5,
                           .usual_expand_chance = machine.hints.runs_ahead ? 0 : 0.25F,
                           .level = drafter.level / 2};
  if (drafter.is_lookup) limits.drafts.drafter = {};
  if (!nodes) limits.drafts.hints = machine.hints;
  limits.blocks = limits.ample_blocks();
  return limits;
}

}  // namespace

Simulation::Simulation(const Machine& machine, SimulatedDrafter drafter, int batch, std::optional<int> nodes,
                       int context)
    : machine_(machine),
      drafter_(std::move(drafter)),
      limits_(limits_of(machine, drafter_, batch, nodes, context)),
      controller_(nodes ? std::nullopt : std::optional(Controller(limits_, machine.hints))),
      scheduler_(limits_, controller_ ? &*controller_ : nullptr) {
  for (int i = 0; i < batch; ++i) add_request(context);
  const StepPlan prompts = scheduler_.plan();
  for (int i = 0; i < batch; ++i) scheduler_.consume(prompts, i, {.count = 1});
}

void Simulation::add_request(int context) {
  scheduler_.add(next_id_++, {std::vector<Token>(context), context, limits_.max_length});
}

// Token 0 is the drafter's first choice, and token 1 its second.
DraftWork Simulation::grow(const StepPlan& plan, std::vector<DraftTree>& trees) const {
  const DraftControl control = controller_ ? controller_->control() : DraftControl{};
  DraftWork work;
  for (std::size_t i = 0; i < trees.size(); ++i) {
    const SequencePlan seq = plan.seqs[i];
    DraftTree& tree = trees[i];
    tree.reset(0, seq.max_nodes, kMaxNodes);
    tree.has_neural_drafts = seq.neural;
    if (const float claim = drafter_.chance(plan.admission_ids[i], round_);
        drafter_.is_lookup && seq.max_nodes > 1)
      tree.add_child(0, 0, claim, {DraftConfidence::of(claim), 0});
    if (!seq.neural) continue;
    std::vector<std::tuple<float, int, Token, float>> guesses;  // -score, depth, token, claimed probability
    int depth = 0;
    float reach = 1;
    while (depth < plan.trees.depth && reach >= plan.trees.expand_chance) {
      ++depth;
      for (const auto& [token, claim] : {std::pair{1, (1 - drafter_.claimed) / 3}, {0, drafter_.claimed}})
        guesses.emplace_back(-reach * control.chance(claim, {0, DraftConfidence::of(claim)}, seq.trust),
                             depth, token, claim);
      reach = -get<0>(guesses.back());
    }
    work = {work.seqs + 1, std::max<double>(work.levels, depth), work.rows + depth};
    std::ranges::sort(guesses);
    std::vector<int> chain{0};
    for (const auto& [score, level, token, claim] : guesses) {
      if (tree.size == tree.max_size) break;
      const int node = tree.add_child(chain[level - 1], token, -score, {0, DraftConfidence::of(claim)});
      if (token == 0) chain.push_back(node);
    }
  }
  return work;
}

Outcome Simulation::verify(RequestId id, const DraftTree& tree) {
  const float chance = drafter_.chance(id, round_);
  Outcome outcome{};
  for (int node = 0; node >= 0; ++outcome.count) {
    const float draw = std::uniform_real_distribution<float>()(random_);
    const Token token = draw < chance ? 0 : draw < chance + std::min(chance, 1 - chance) / 3 ? 1 : 2;
    outcome.path[outcome.count] = static_cast<std::int8_t>(node);
    outcome.samples[outcome.count].token = token;
    node = tree.find_child(node, token);
  }
  outcome.drafts = AcceptTokensOp::count_drafts(tree, outcome.samples[0].token, false);
  return outcome;
}

// Returns the round's true cost. `time` gets it with noise, which includes an occasional long stall.
double Simulation::cost(const StepPlan& plan, RoundTime& time) {
  const int used_rows = time.rows;
  if (machine_.hints.runs_ahead) {
    const double seqs = bucket(plan.trees.neural_seqs);
    time.rows = bucket(plan.max_rows);
    time.draft = {seqs, seqs > 0 ? plan.trees.depth : 0.0,
                  seqs * (1 + (plan.trees.depth - 1) * plan.trees.width)};
  }
  const double drafting = drafter_.level * (time.draft.levels + time.draft.rows * machine_.costly_row / 3);
  const double verifying =
      1 + machine_.cheap_row * (std::min(time.rows, machine_.free_rows) - 1) +
      machine_.costly_row * std::max(time.rows - machine_.free_rows, 0) +
      machine_.score * time.rows * plan.load.context +
      machine_.expert * (touched_experts(machine_.hints.experts, machine_.hints.top_k,
                                         machine_.hints.skips_padding ? used_rows : time.rows) -
                         machine_.hints.top_k);
  const double noise = 0.01 * (random_() % 50 == 0 ? 5 : std::normal_distribution<double>(1, 0.05)(random_));
  time.seconds = noise * (drafting + verifying);
  time.draft_seconds = noise * drafting;
  if (machine_.hints.runs_ahead) time = {.rows = time.rows, .seconds = time.seconds};
  return drafting + verifying;
}

double Simulation::run(int rounds) {
  drafts.assign(limits_.max_batch, 0);
  neural_rounds = drafts;
  double tokens = 0;
  double clock = 0;
  for (const int end = round_ + rounds; round_ < end; ++round_) {
    StepPlan plan = scheduler_.plan();
    const auto seqs = static_cast<int>(plan.seqs.size());
    std::vector<DraftTree> trees(seqs);
    RoundTime time{.draft = grow(plan, trees)};
    DraftControl control{
        .draft_rows = controller_ && !machine_.hints.runs_ahead ? rows_for(plan, trees) : plan.draft_rows,
        .least_score = plan.control.least_score};
    SoloTeam team;
    ScoreHistogram histogram;
    trim_to_budget(team, {{plan.seqs.data(), seqs}, {trees.data(), seqs}, {&control, 1}}, histogram);
    std::vector<Outcome> outcomes;
    for (int i = 0; i < seqs; ++i) {
      const RequestId id = plan.admission_ids[i];  // no request is admitted twice
      outcomes.push_back(verify(id, trees[i]));
      tokens += outcomes[i].count;
      time.rows += trees[i].size;
      drafts[id] += trees[i].size - 1;
      neural_rounds[id] += plan.seqs[i].neural ? 1 : 0;
    }
    FORERUN_CHECK(time.rows <= plan.max_rows && plan.max_rows <= limits_.max_tree_rows());
    clock += cost(plan, time);
    if (controller_) controller_->learn(plan, trees, outcomes, time);
    for (int i = 0; i < seqs; ++i) scheduler_.consume(plan, i, outcomes[i]);
  }
  return tokens / clock;
}

}  // namespace forerun
