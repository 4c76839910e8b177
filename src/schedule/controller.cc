#include "schedule/controller.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

namespace forerun {
namespace {

constexpr double kProbeShare = 0.01;  // of the time, for a neural drafter that does not pay
constexpr int kProbeTurns = 4;
constexpr int kProbeDepth = 2;  // on a queued back end

constexpr double kSureGuess = 0.9;  // what running a node yields at best
constexpr double kMostShootChance = 0.8;

// A queued back end runs every level, so their number is chosen. Others stop when no node is worth its price.
std::vector<int> depth_choices(const DraftBudget& budget) {
  const int most = budget.drafter.max_depth;
  if (most > 0 && !budget.hints->queued) return {0, most};
  std::vector<int> depths(most + 1);
  std::iota(depths.begin(), depths.end(), 0);
  return depths;
}

}  // namespace

Controller::Controller(const Limits& limits)
    : queued_(limits.drafts.hints->queued),
      max_rows_(limits.max_tree_rows()),
      drafter_(limits.drafts.drafter),
      costs_(*limits.drafts.hints, drafter_),
      calibration_(limits.max_batch),
      prospects_(depth_choices(limits.drafts)),
      usual_work_{1, 3, 3} {}

double Controller::verify_seconds(const Load& load, int draft_rows) const {
  return costs_.predict({.context = load.context,
                         .turns = static_cast<double>(load.turns),
                         .rows = static_cast<double>(load.turns + load.other_rows + draft_rows)});
}

double Controller::draft_seconds(const Load& load, const DraftWork& work) const {
  return costs_.predict({.context = load.context, .draft = work});
}

// In powers of two, since each width has its own graphs.
int Controller::width_for(const Load& load, int draft_rows) const {
  if (!queued_) return kDynamicWidth / 2;
  return static_cast<int>(
      std::bit_floor<unsigned>(std::clamp((draft_rows / load.drafting + 1) / 4, 1, kDynamicWidth)));
}

DraftWork Controller::work_for(int turns, int depth, int width) const {
  if (depth == 0 || turns == 0) return {};
  const double count = queued_ ? bucket(turns) : turns;
  if (queued_) return {count, static_cast<double>(depth), count * (1 + (depth - 1) * width)};
  return {count, usual_work_.levels, count * usual_work_.rows};
}

std::vector<Controller::Option> Controller::options_for(const Load& load) const {
  std::vector<Prospects::Curve> curves;
  for (int choice = 0; choice < std::ssize(prospects_.depths()); ++choice)
    curves.push_back(prospects_.curve(choice));
  std::vector<Option> options;
  for (const double share : Prospects::kShares) {
    const int wanted = load.turns + static_cast<int>(std::ceil(share * load.drafting));
    const int rows = std::max(std::min(queued_ ? bucket(wanted) : wanted, max_rows_) - load.turns, 0);
    if (!options.empty() && options.back().draft_rows == rows) continue;
    const double verifying = verify_seconds(load, rows);
    for (int choice = 0; choice < std::ssize(curves); ++choice) {
      const DraftWork work = work_for(load.drafting, prospects_.depths()[choice], width_for(load, rows));
      options.push_back(
          {choice, rows,
           load.turns +
               load.drafting * Prospects::at(curves[choice], static_cast<double>(rows) / load.drafting),
           verifying + draft_seconds(load, work)});
    }
  }
  return options;
}

Sizing Controller::plan(const Load& load) {
  if (load.drafting == 0) return {};
  // Time that this round takes is lost to the requests that still read their prompts too.
  const Load steady{
      .turns = load.turns + load.prompts, .drafting = load.drafting + load.prompts, .context = load.context};
  rate_ = 0;
  for (const Option& option : options_for(steady)) rate_ = std::max(rate_, option.tokens / option.seconds);

  const std::vector<Option> options = options_for(load);
  const auto worth = [&](const Option& option) { return option.tokens - rate_ * option.seconds; };
  Option best = std::ranges::max(options, {}, worth);
  const double surplus = worth(best) - worth(std::ranges::max(options, {}, [&](const Option& option) {
                           return option.choice == 0 ? worth(option) : -INFINITY;
                         }));
  if (queued_) vary(load, best);

  Sizing sizing{.nodes = std::min(8 + 4 * ceil_div(best.draft_rows, load.drafting), kMaxNodes),
                .draft_rows = queued_ ? best.draft_rows : max_rows_,
                .neural_turns = load.drafting,
                .depth = prospects_.depths()[best.choice],
                .width = width_for(load, best.draft_rows),
                .shoot_chance = queued_ ? 0 : shoot_chance(load, best.draft_rows)};
  if (sizing.depth > 0) {
    // A request's gain goes with its trust, and must cover what it adds to the drafter's work.
    const auto price = [&](int turns) {
      return rate_ * draft_seconds(load, work_for(turns, sizing.depth, sizing.width));
    };
    const double gain = (surplus + price(load.drafting)) / load.drafting;
    sizing.least_trust = static_cast<float>((price(load.drafting) - price(load.drafting - 1)) / gain);
    sizing.least_trust = std::min(sizing.least_trust, 0.7F);
  } else if (drafter_.max_depth > 0) {
    sizing.neural_turns = std::min(load.drafting, kProbeTurns);
    const int depth = queued_ ? std::min(kProbeDepth, drafter_.max_depth) : drafter_.max_depth;
    if (can_afford_probe(load, sizing.neural_turns, depth)) sizing.depth = depth;
  }
  return sizing;
}

float Controller::shoot_chance(const Load& load, int draft_rows) const {
  const int rows = std::max(draft_rows, load.drafting);
  const double node = (verify_seconds(load, rows) - verify_seconds(load, 0)) / rows;
  const double level = draft_seconds(load, {.levels = 1.0 / load.drafting, .rows = 1});
  return static_cast<float>(std::min(rate_ * (node + level) / kSureGuess, kMostShootChance));
}

// Rounds of one size tell nothing of others, so a few try a neighbour. Where the host sees the trees, sizes
// vary anyway.
void Controller::vary(const Load& load, Option& option) {
  const int spacing = ++rounds_ < 64 ? 2 : 16;
  if (rounds_ % spacing != 0) return;
  const auto fitted = [&](int rows) {
    return std::max(std::min(bucket(load.turns + rows), max_rows_) - load.turns, 0);
  };
  const int step = rounds_ / spacing % 4;
  if (step == 0) option.draft_rows = fitted(option.draft_rows + 1);
  if (step == 1) option.draft_rows = fitted(option.draft_rows / 2);
  if (step == 2 && option.choice > 0) option.choice = std::min(option.choice + 1, drafter_.max_depth);
  if (step == 3 && option.choice > 1) --option.choice;
}

bool Controller::can_afford_probe(const Load& load, int turns, int depth) {
  DraftWork work = work_for(turns, depth, 1);
  const double reading = draft_seconds({}, {.rows = load.lag * turns});
  const double price = (draft_seconds(load, work) + reading) / verify_seconds(load, 0);
  probe_credit_ += kProbeShare;
  if (probe_credit_ < price) return false;
  probe_credit_ = 0;
  return true;
}

int Controller::rows_for(const StepPlan& plan, std::span<const DraftTree> trees) const {
  std::vector<float> scores;
  for (std::size_t i = 0; i < trees.size(); ++i) {
    if (!plan.turns[i].is_static)
      scores.insert(scores.end(), trees[i].score + 1, trees[i].score + trees[i].size);
  }
  std::ranges::sort(scores, std::greater());
  const int most = std::min(static_cast<int>(scores.size()), plan.draft_rows);
  int best = 0;
  double best_worth = -rate_ * verify_seconds(plan.load, 0);
  double tokens = 0;
  for (int rows = 1; rows <= most; ++rows) {
    tokens += scores[rows - 1];
    const double worth = tokens - rate_ * verify_seconds(plan.load, rows);
    if (worth <= best_worth) continue;
    best = rows;
    best_worth = worth;
  }
  return best;
}

void Controller::learn(const StepPlan& plan, std::span<const DraftTree> trees,
                       std::span<const Outcome> outcomes, const RoundTime& time) {
  std::vector<const DraftTree*> dynamic;
  for (std::size_t i = 0; i < trees.size(); ++i) {
    if (plan.turns[i].max_nodes == 1 || plan.turns[i].is_static || outcomes[i].count == 0) continue;
    calibration_.learn(plan.turns[i].slot, trees[i], outcomes[i]);
    dynamic.push_back(&trees[i]);
  }
  prospects_.learn(dynamic, steering(), plan.trees.depth);
  if (time.draft.turns > 0) {
    constexpr double kNews = 0.05;
    usual_work_.levels = std::lerp(usual_work_.levels, time.draft.levels, kNews);
    usual_work_.rows = std::lerp(usual_work_.rows, time.draft.rows / time.draft.turns, kNews);
  }

  if (plan.has_prompts || !time.is_typical || time.rows == 0) return;
  RoundWork work{plan.load.context, static_cast<double>(plan.load.turns), static_cast<double>(time.rows)};
  if (queued_) work.draft = work_for(plan.trees.neural_turns, plan.trees.depth, plan.trees.width);
  if (queued_ && plan.lag > 0) return;
  costs_.learn(work, time.seconds - time.draft_seconds);
  if (time.draft.turns > 0 && plan.lag == 0)
    costs_.learn({.context = work.context, .draft = time.draft}, time.draft_seconds);
}

}  // namespace forerun
