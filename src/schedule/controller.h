#pragma once

#include <span>
#include <vector>

#include "schedule/acceptance_model.h"
#include "schedule/calibration.h"
#include "schedule/cost_model.h"

namespace forerun {

constexpr int kDraftsToJudge = 24;  // enough to tell a broken drafter from a weak one
constexpr int kJudgedPerRound = 4;  // a cap, since a batch may be copies of one request

// A round's measured size and duration.
struct RoundTime {
  int rows = 0;
  DraftWork draft;           // not measured on a back end that runs ahead
  double draft_seconds = 0;  // nor is this
  double seconds = 0;        // of the whole round
  bool is_typical = true;    // false if a one-off delay, such as graph capture, is included
};

// The number of draft rows that maximizes the expected accepted tokens minus the plan's row_prices.
int rows_for(const StepPlan& plan, std::span<const DraftTree> trees);

// Chooses each round's draft budget to maximize tokens per second. It adds a node or a level only if the
// expected accepted tokens exceed the added time multiplied by the current throughput. It reads no clock:
// learn() gives it each round's duration.
class Controller {
 public:
  Controller(const Limits& limits, const CostHints& hints);

  void admit(int slot) { calibration_.admit(slot); }
  float trust(int slot) const { return calibration_.trust(slot); }
  const DraftControl& control() const { return calibration_.control(); }

  Sizing plan(const Load& load);
  void fill_control(StepPlan& plan) const;  // sets plan.control and plan.row_prices

  // `trees` is empty for a round without drafts.
  void learn(const StepPlan& plan, std::span<const DraftTree> trees, std::span<const Outcome> outcomes,
             const RoundTime& time);

 private:
  struct Option {
    int choice;  // an index into AcceptanceModel::depths()
    int draft_rows;
    double tokens;
    double seconds;
  };

  std::vector<Option> options_for(const Load& load) const;
  int padded(const Load& load, int draft_rows) const;
  int width_for(const Load& load, int draft_rows) const;
  DraftWork work_for(int seqs, int depth, int width) const;
  double verify_seconds(const Load& load, int draft_rows) const;
  double draft_seconds(const Load& load, const DraftWork& work) const;
  float expand_chance(const Load& load, int draft_rows) const;
  bool needs_trial(const Load& load);
  bool explore(const Load& load, Option& option);
  bool can_afford_probe(const Load& load, const Option& option, double loss);

  bool runs_ahead_;
  // A round costs by the rows in use, not by its bucket. A GPU then drops the nodes that are not worth a row.
  bool counts_rows_;
  int max_rows_;
  DraftProfile drafter_;
  CostModel costs_;
  Calibration calibration_;
  AcceptanceModel acceptance_;

  double rate_ = 0;           // the best predicted throughput, in tokens per unit of CostModel's time
  double row_discount_ = 0;   // lowers this round's row prices, to explore larger trees
  double row_price_ = 0;      // of one more row in this round, in tokens
  double probe_credit_ = 0;   // time saved up for the next probe, in plain decode steps
  double probe_promise_ = 0;  // the last probe's expected gain; charged if it gains nothing
  std::int64_t rounds_ = 0;
  std::int64_t spare_rows_until_ = 0;  // a value of rounds_
  std::int64_t seqs_ = 0;              // sequences that could have had neural drafts, summed over the rounds
  int drafted_ = 0;                    // sequences that the neural drafter has drafted for
  int trials_ = 0;
};

}  // namespace forerun
