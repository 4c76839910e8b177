#include "engine/drafter_watch.h"

#include <fmt/core.h>

namespace forerun {

void DrafterWatch::add(const Progress& progress) {
  constexpr int kMostGuesses = 200;
  constexpr int kRounds = 4000;
  if (is_done_) return;
  ++rounds_;
  guesses_ += progress.drafts.first != FirstDraft::kNone ? 1 : 0;
  hits_ += progress.drafts.first == FirstDraft::kRight ? 1 : 0;
  const bool is_wrong = guesses_ >= kTellingGuesses && 10 * hits_ < guesses_;
  if (is_wrong) {
    notify_(
        fmt::format("the drafter had the next token among its guesses in only {} of {} rounds; "
                    "`forerun inspect` checks the drafter",
                    hits_, guesses_));
  } else if (rounds_ == kRounds && is_named_) {
    notify_(
        fmt::format("the drafter has run in only {} of {} rounds; it is left out where it saves no time, or "
                    "a request turns it off",
                    guesses_, rounds_));
  }
  is_done_ = is_wrong || guesses_ == kMostGuesses || rounds_ == kRounds;
}

}  // namespace forerun
