#include "engine/drafter_watch.h"

#include <fmt/core.h>

namespace forerun {

void DrafterWatch::add(const std::vector<Progress>& round) {
  constexpr int kMaxDrafts = 200;  // the watch ends after this many, or after a warning
  constexpr int kSeqsToJudgeUse = 4000;
  if (judged_ >= kMaxDrafts) return;
  const int judged_before = judged_;
  for (const Progress& progress : round) {
    const bool has_drafted = progress.drafts.first != FirstDraft::kNone;
    if (has_drafted && judged_ < judged_before + kJudgedPerRound) {
      ++judged_;
      hits_ += progress.drafts.first == FirstDraft::kRight ? 1 : 0;
      expected_hits_ += progress.drafts.claimed / 255.0;
    }
    drafts_ += has_drafted ? 1 : 0;
  }
  seqs_ += std::ssize(round);
  // A drafter that reads the wrong target layers is right 40 to 65% as often as it predicts, and a sound one
  // over 75%. The slack of four hits allows for chance.
  const bool is_overconfident = hits_ < 0.7 * expected_hits_ - 4;
  if (judged_ >= kDraftsToJudge && (10 * hits_ < judged_ || is_overconfident)) {
    notify_(
        fmt::format("the drafter had the next token among its guesses in only {} of {} rounds, and expected "
                    "{:.0f}; it may be set up wrongly, or trained on other text. `forerun inspect` checks "
                    "the drafter",
                    hits_, judged_, expected_hits_));
    judged_ = kMaxDrafts;
  } else if (seqs_ >= kSeqsToJudgeUse && drafts_ < kMaxDrafts) {
    if (is_named_)
      notify_(
          fmt::format("the drafter has run in only {} of {} rounds; it is left out where it saves no time, "
                      "or a request turns it off",
                      drafts_, seqs_));
    judged_ = kMaxDrafts;
  }
}

}  // namespace forerun
