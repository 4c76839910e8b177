#pragma once

#include <span>
#include <vector>

#include "schedule/acceptance_model.h"
#include "schedule/calibration.h"
#include "schedule/cost_model.h"

namespace forerun {

constexpr int kTellingGuesses = 24;  // enough to tell a broken drafter from a weak one
constexpr int kTellingInRound = 4;   // only so many count, since a batch may be copies of one request

// What a round turned out to be, and how long it took.
struct RoundTime {
  int rows = 0;
  DraftWork draft;           // only a back end that is not queued tells
  double draft_seconds = 0;  // likewise
  double seconds = 0;        // of the whole round
  bool is_typical = true;    // nothing that happens only once delayed it
};

// The rows that the nodes deserve at the plan's prices.
int rows_for(const StepPlan& plan, std::span<const DraftTree> trees);

// Sizes rounds for the most tokens in a second. A node or a level is worth its time if it promises more
// tokens than that time gives otherwise. The controller has no clock of its own: it is told what rounds took.
class Controller {
 public:
  Controller(const Limits& limits, const CostHints& hints);

  void admit(int slot) { calibration_.admit(slot); }
  float trust(int slot) const { return calibration_.trust(slot); }
  const DraftControl& control() const { return calibration_.control(); }

  Sizing plan(const Load& load);
  void upload_control(StepPlan& plan) const;  // fills in its steering and row prices

  // Without trees for a round that had no drafts.
  void learn(const StepPlan& plan, std::span<const DraftTree> trees, std::span<const Outcome> outcomes,
             const RoundTime& time);

 private:
  struct Option {
    int choice;  // among AcceptanceModel::depths()
    int draft_rows;
    double tokens;
    double seconds;
  };

  std::vector<Option> options_for(const Load& load) const;
  int fitted(const Load& load, int draft_rows) const;
  int width_for(const Load& load, int draft_rows) const;
  DraftWork work_for(int seqs, int depth, int width) const;
  double verify_seconds(const Load& load, int draft_rows) const;
  double draft_seconds(const Load& load, const DraftWork& work) const;
  float expand_chance(const Load& load, int draft_rows) const;
  bool owes_hearing(const Load& load);
  bool vary(const Load& load, Option& option);
  bool can_afford_probe(const Load& load, const Option& option, double loss);

  bool runs_ahead_;
  int max_rows_;
  DraftProfile drafter_;
  CostModel costs_;
  Calibration calibration_;
  AcceptanceModel acceptance_;

  double rate_ = 0;           // tokens for a unit of time, at best
  double row_discount_ = 0;   // in this round, to try more rows than seem to pay
  double probe_credit_ = 0;   // in plain steps
  double probe_promise_ = 0;  // of the last probe, which is owed if it brings nothing
  std::int64_t rounds_ = 0;
  std::int64_t seqs_ = 0;
  int guesses_ = 0;  // turns in which the neural drafter guessed
  int hearings_ = 0;
};

}  // namespace forerun
