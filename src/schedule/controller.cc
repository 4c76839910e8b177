#include "schedule/controller.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

namespace forerun {
namespace {

// The share of time spent on probes, which retry a neural drafter that has not been paying off.
constexpr double kProbeShare = 0.006;
constexpr int kProbeSeqs = 4;

// A neural drafter must win by this margin, since its gain is less certain than its cost.
constexpr double kMargin = 0.015;

// The least speed-up that lookup must give a batch when no request is waiting. A smaller one finishes only
// some requests sooner, so the batch takes as many rounds as without drafts, and each is slower.
constexpr double kClosedGain = 1.05;
constexpr int kLeastClosedSeqs = 4;

constexpr double kMinRowGain = 0.002;   // expected tokens that even a seemingly free row must add
constexpr double kTrialDiscount = 0.3;  // off the row prices, in a round that explores
constexpr double kDoubtfulGain = 1.2;   // below this speed-up, a few rounds try plain decoding

// With priced rows on a GPU: the rows that a request may have beyond the usual number, and for how many
// rounds after a node was worth its price. They enlarge the round's bucket, even if unused.
constexpr int kSpareRows = 7;
constexpr int kSpareRounds = 32;

// Caps Sizing::least_trust, relative to the mean trust, so that some request always gets the chosen drafter.
constexpr double kMostTrustAsked = 0.7;
constexpr double kLongestWait = 100;     // rounds that a request can be expected to last
constexpr double kMostExpandGain = 0.9;  // the most tokens that expanding a node can add
constexpr double kMostExpandChance = 0.8;

// A back end that runs ahead runs every planned level, so the depth is chosen in advance. Other back ends
// stop drafting once no node is worth expanding.
std::vector<int> depth_choices(int most, bool runs_ahead) {
  if (most > 0 && !runs_ahead) return {0, most};
  std::vector<int> depths(most + 1);
  std::iota(depths.begin(), depths.end(), 0);
  return depths;
}

double tokens_for(const Load& load, const AcceptanceModel::Curve& curve, int draft_rows) {
  return load.seqs +
         load.drafting * AcceptanceModel::at(curve, static_cast<double>(draft_rows) / load.drafting);
}

}  // namespace

Controller::Controller(const Limits& limits, const CostHints& hints)
    : runs_ahead_(hints.runs_ahead),
      counts_rows_(!hints.runs_ahead || hints.skips_padding),
      max_rows_(limits.max_tree_rows()),
      drafter_(limits.drafts.drafter),
      costs_(hints, drafter_),
      calibration_(limits.max_batch),
      acceptance_(depth_choices(drafter_.max_depth, runs_ahead_)) {}

double Controller::verify_seconds(const Load& load, int draft_rows) const {
  return costs_.predict({.context = load.context,
                         .seqs = static_cast<double>(load.seqs),
                         .rows = static_cast<double>(load.seqs + load.other_rows + draft_rows)});
}

double Controller::draft_seconds(const Load& load, const DraftWork& work) const {
  return costs_.predict({.context = load.context, .draft = work});
}

// Widths are powers of two, since each width needs its own graphs.
int Controller::width_for(const Load& load, int draft_rows) const {
  if (!runs_ahead_) return kDynamicWidth / 2;
  return static_cast<int>(
      std::bit_floor<unsigned>(std::clamp((draft_rows / load.drafting + 1) / 4, 1, kDynamicWidth)));
}

DraftWork Controller::work_for(int seqs, int depth, int width) const {
  if (depth == 0 || seqs == 0) return {};
  const double count = runs_ahead_ ? bucket(seqs) : seqs;
  if (runs_ahead_) return {count, static_cast<double>(depth), count * (1 + (depth - 1) * width)};
  return {count * acceptance_.usual_work().seqs, acceptance_.usual_work().levels,
          count * acceptance_.usual_work().rows};
}

// Rounds the draft rows up to fill the graph's padding, which costs nothing.
int Controller::padded(const Load& load, int draft_rows) const {
  const int rows = load.seqs + draft_rows;
  return std::max(std::min(counts_rows_ ? rows : bucket(rows), max_rows_) - load.seqs, 0);
}

std::vector<Controller::Option> Controller::options_for(const Load& load) const {
  std::vector<AcceptanceModel::Curve> curves(acceptance_.depths().size());
  for (int choice = 0; choice < std::ssize(curves); ++choice) curves[choice] = acceptance_.curve(choice);
  // The drafter's catch-up cost is spread over the rounds that are left.
  const double catch_up =
      draft_seconds({}, {.rows = load.lag * load.drafting}) / std::clamp(load.left / 2, 1.0, kLongestWait);
  std::vector<Option> options;
  for (const double rows_per_seq : AcceptanceModel::kRowsPerSeq) {
    const int rows = padded(load, static_cast<int>(std::ceil(rows_per_seq * load.drafting)));
    if (!options.empty() && options.back().draft_rows == rows) continue;
    const double verifying = verify_seconds(load, rows);
    for (int choice = 0; choice < std::ssize(curves); ++choice) {
      const DraftWork work = work_for(load.drafting, acceptance_.depths()[choice], width_for(load, rows));
      options.push_back({choice, rows, tokens_for(load, curves[choice], rows),
                         verifying + draft_seconds(load, work) + (choice > 0 ? catch_up : 0)});
    }
  }
  return options;
}

Sizing Controller::plan(const Load& load) {
  row_price_ = 0;
  // The first measured round has no drafts, and is the baseline for all others.
  if (load.drafting == 0 || (!costs_.is_measured() && load.other_rows == 0)) return {};
  // Requests in prefill also wait for this round, so the throughput counts them as if they were decoding.
  const Load steady{
      .seqs = load.seqs + load.prompts, .drafting = load.drafting + load.prompts, .context = load.context};
  rate_ = 0;
  for (const Option& option : options_for(steady)) rate_ = std::max(rate_, option.tokens / option.seconds);

  const std::vector<Option> options = options_for(load);
  const auto worth = [&](const Option& option) {
    return option.tokens * (option.choice > 0 ? 1 - kMargin : 1) - kMinRowGain * option.draft_rows -
           rate_ * option.seconds;
  };
  const auto best_of = [&](bool neural) {
    return std::ranges::max(options, {}, [&](const Option& option) {
      return (option.choice > 0) == neural ? worth(option) : -INFINITY;
    });
  };
  const Option without = best_of(false);
  const Option with = best_of(true);
  const double surplus = worth(with) - worth(without);
  if (with.choice > 0 && needs_trial(load)) {
    row_discount_ = 0;
    return {.nodes = kMaxNodes,  // or lookup may crowd out the neural drafts
            .draft_rows = runs_ahead_ ? without.draft_rows : max_rows_,
            .neural_seqs = std::min(load.drafting, kProbeSeqs),
            .depth = 1,
            .width = 1};
  }
  Option best = surplus > 0 ? with : without;
  const bool gains_too_little =
      best.choice == 0 && load.is_closed && load.seqs >= kLeastClosedSeqs &&
      best.tokens / best.seconds < kClosedGain * load.seqs / verify_seconds(load, padded(load, 0));
  if (gains_too_little) best = options.front();
  const bool probes = with.choice > 0 && best.choice == 0 && can_afford_probe(load, with, -surplus);
  row_discount_ = probes ? kTrialDiscount : 0;
  const bool explores = !probes && explore(load, best);

  Sizing sizing{.nodes = std::min(8 + 4 * ceil_div(best.draft_rows, load.drafting), kMaxNodes),
                .draft_rows = runs_ahead_ || explores || (gains_too_little && row_discount_ == 0)
                                  ? best.draft_rows
                                  : max_rows_,
                .neural_seqs = load.drafting,
                .depth = acceptance_.depths()[best.choice],
                .width = width_for(load, best.draft_rows),
                .expand_chance = runs_ahead_ ? 0 : expand_chance(load, best.draft_rows)};
  if (runs_ahead_ && counts_rows_ && !explores && !gains_too_little) {
    // The trees are not known yet, so the device keeps the nodes that beat a row's price. For kSpareRounds
    // after any node did, the budget has spare rows.
    const int more = padded(load, best.draft_rows + load.drafting);
    row_price_ = rate_ * (1 - row_discount_) *
                 (verify_seconds(load, more) - verify_seconds(load, best.draft_rows)) /
                 std::max(more - best.draft_rows, 1);
    const bool is_trusted = !probes && (sizing.depth == 0 || drafted_ == kDraftsToJudge);
    if (is_trusted && rounds_ < spare_rows_until_)
      sizing.draft_rows = padded(load, best.draft_rows + kSpareRows * load.drafting);
  }
  if (sizing.depth > 0) {
    // A request's gain is proportional to its trust, and must cover the drafter's extra work for it.
    const auto price = [&](int seqs) {
      return rate_ * draft_seconds(load, work_for(seqs, sizing.depth, sizing.width));
    };
    const double gain = (surplus + price(load.drafting)) / load.drafting;
    const double part = (price(load.drafting) - price(load.drafting - 1)) / gain;
    sizing.least_trust = static_cast<float>(std::min(part, kMostTrustAsked) * load.trust);
  } else if (probes) {
    sizing.is_probe = true;
    sizing.neural_seqs = std::min(load.drafting, kProbeSeqs);
    sizing.depth = acceptance_.depths()[with.choice];
    if (runs_ahead_ && sizing.neural_seqs == load.drafting) sizing.draft_rows = with.draft_rows;
  }
  // An untried drafter starts small.
  if (rounds_ < 5) sizing.nodes = std::min(sizing.nodes, 1 + (1 << rounds_));
  // Without draft rows, lookup only refreshes the estimates, so every fourth round is enough.
  if (runs_ahead_ && sizing.draft_rows == 0 && sizing.depth == 0 && rounds_ % 4 != 0) sizing.nodes = 1;
  return sizing;
}

// A drafter that the controller rejects at once would never reveal that it is broken. So it gets a few trial
// rounds of one level, unless it would first have to catch up on a long context.
bool Controller::needs_trial(const Load& load) {
  constexpr int kFirstSeqs = 64;  // a drafter that pays off is judged within these anyway
  constexpr int kMostTrials = 48;
  constexpr double kMostLag = 256;
  seqs_ += load.drafting;
  if (drafted_ >= kDraftsToJudge || seqs_ < kFirstSeqs || trials_ == kMostTrials || load.lag > kMostLag)
    return false;
  ++trials_;
  return true;
}

float Controller::expand_chance(const Load& load, int draft_rows) const {
  const int rows = std::max(draft_rows, load.drafting);
  const double node = (verify_seconds(load, rows) - verify_seconds(load, 0)) / rows;
  const double level = draft_seconds(load, {.levels = 1.0 / load.drafting, .rows = 1});
  return static_cast<float>(std::min(rate_ * (node + level) / kMostExpandGain, kMostExpandChance));
}

// Exploration: rounds of one size say nothing about other sizes, so a few rounds try a neighbouring size, or
// no drafts if drafts gain little. Returns whether this round overrides the usual sizing.
bool Controller::explore(const Load& load, Option& option) {
  const int spacing = ++rounds_ < 64 ? 2 : 16;
  if (rounds_ % spacing != 0) return false;
  const auto step = rounds_ / spacing % 4;
  if (step == 1 &&
      option.tokens / option.seconds < kDoubtfulGain * load.seqs / verify_seconds(load, padded(load, 0))) {
    option = {};
    return true;
  }
  if (counts_rows_) {
    // Smaller rounds need no exploring: they occur whenever a tree's nodes are unlikely.
    if (step == 0) row_discount_ = kTrialDiscount;
    if (runs_ahead_ && step == 2 && option.choice > 0)
      option.choice = std::min(option.choice + 1, drafter_.max_depth);
    return false;
  }
  if (step == 0) {
    // Try more rows only if they would pay off at a third of their predicted cost.
    const int more = padded(load, option.draft_rows + 1);
    const double tokens = tokens_for(load, acceptance_.curve(option.choice), more) - option.tokens;
    if (3 * tokens > rate_ * (verify_seconds(load, more) - verify_seconds(load, option.draft_rows)))
      option.draft_rows = more;
  }
  if (step == 1) option.draft_rows = padded(load, option.draft_rows / 2);
  if (step == 2 && option.choice > 0) option.choice = std::min(option.choice + 1, drafter_.max_depth);
  if (step == 3 && option.choice > 1) --option.choice;
  return true;
}

// A probe costs the drafter's work minus its expected gain, so a nearly useful drafter is probed often.
bool Controller::can_afford_probe(const Load& load, const Option& option, double loss) {
  const int seqs = std::min(load.drafting, kProbeSeqs);
  const double work = draft_seconds(load, work_for(seqs, acceptance_.depths()[option.choice], 1));
  const double net = seqs == load.drafting ? std::clamp(loss / rate_, work / 4, work) : work;
  const double catch_up = draft_seconds({}, {.rows = load.lag * seqs});
  probe_credit_ += kProbeShare;
  if (probe_credit_ * verify_seconds(load, 0) < net + catch_up) return false;
  probe_credit_ = 0;
  probe_promise_ = (work - net) / verify_seconds(load, 0);
  return true;
}

void Controller::fill_control(StepPlan& plan) const {
  plan.control = control();
  plan.control.least_score = static_cast<float>(row_price_);
  if (runs_ahead_) return;
  int most = 0;
  for (const SequencePlan& seq : plan.seqs) most += seq.max_nodes - 1;
  for (int rows = 0; rows <= std::min(most, plan.draft_rows); ++rows)
    plan.row_prices.push_back(rate_ * (1 - row_discount_) * verify_seconds(plan.load, rows));
}

int rows_for(const StepPlan& plan, std::span<const DraftTree> trees) {
  std::vector<float> scores;
  for (std::size_t i = 0; i < trees.size(); ++i) {
    if (!plan.seqs[i].is_static)
      scores.insert(scores.end(), trees[i].score + 1, trees[i].score + trees[i].size);
  }
  std::ranges::sort(scores, std::greater());
  const int most = std::min(static_cast<int>(scores.size()), plan.draft_rows);
  int best = 0;
  double best_worth = most > 0 ? -plan.row_prices[0] : 0;
  double tokens = 0;
  for (int rows = 1; rows <= most; ++rows) {
    tokens += scores[rows - 1];
    const double worth = tokens - plan.row_prices[rows];
    if (worth <= best_worth) continue;
    best = rows;
    best_worth = worth;
  }
  return best;
}

void Controller::learn(const StepPlan& plan, std::span<const DraftTree> trees,
                       std::span<const Outcome> outcomes, const RoundTime& time) {
  std::vector<const DraftTree*> dynamic;
  int neural = 0;
  int gained = 0;
  int drafted = 0;
  for (std::size_t i = 0; i < trees.size(); ++i) {
    if (plan.seqs[i].max_nodes == 1 || plan.seqs[i].is_static || outcomes[i].count == 0) continue;
    calibration_.learn(plan.seqs[i].slot, trees[i], outcomes[i]);
    dynamic.push_back(&trees[i]);
    if (trees[i].size + trees[i].trimmed > 1 && trees[i].score[1] > plan.control.least_score &&
        plan.control.least_score > 0)
      spare_rows_until_ = rounds_ + kSpareRounds;
    if (!plan.seqs[i].neural) continue;
    drafted += outcomes[i].drafts.first != FirstDraft::kNone ? 1 : 0;
    neural = static_cast<int>(dynamic.size());
    gained += outcomes[i].count - 1;
  }
  drafted_ = std::min(drafted_ + std::min(drafted, kJudgedPerRound), kDraftsToJudge);
  if (plan.is_probe && gained == 0) probe_credit_ -= probe_promise_;
  calibration_.age();
  acceptance_.learn(dynamic, neural, control(), plan.trees.depth, time.draft);

  if (plan.has_prefill || !time.is_typical || time.rows == 0) return;
  RoundWork work{plan.load.context, static_cast<double>(plan.load.seqs), static_cast<double>(time.rows)};
  if (runs_ahead_ && counts_rows_) {
    work.rows = 0;
    for (const Outcome& outcome : outcomes) work.rows += outcome.count > 0 ? 1 + outcome.drafts.verified : 0;
    if (work.rows == 0) return;
  }
  if (runs_ahead_) work.draft = work_for(plan.trees.neural_seqs, plan.trees.depth, plan.trees.width);
  if (runs_ahead_ && plan.lag > 0) return;
  costs_.learn(work, time.seconds - time.draft_seconds);
  if (time.draft.seqs > 0 && plan.lag == 0)
    costs_.learn({.context = work.context, .draft = time.draft}, time.draft_seconds);
}

}  // namespace forerun
