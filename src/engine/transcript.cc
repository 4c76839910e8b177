#include "engine/transcript.h"

#include <cmath>
#include <utility>

namespace forerun {
namespace {

void count_round(std::vector<int>& by_depth, int depth) {
  if (std::ssize(by_depth) < depth) by_depth.resize(depth);
  for (int i = 0; i < depth; ++i) ++by_depth[i];
}

}  // namespace

Transcript::Transcript(std::vector<Token> prompt, std::optional<Detokenizer> detokenizer,
                       std::vector<std::string> stops)
    : detokenizer_(std::move(detokenizer)),
      stops_(std::move(stops)),
      completion_{.prompt_token_ids = std::move(prompt)} {}

void Transcript::note_admission(double now, int cached) {
  if (admitted_) return;
  admitted_ = now;
  completion_.stats.cached_tokens = cached;
}

Update Transcript::add(const Progress& progress, double now) {
  Stats& stats = completion_.stats;
  if (stats.rounds++ == 0) {
    first_token_ = now;
    stats.prefill_seconds = now - admitted_.value_or(now);
  }
  stats.decode_seconds = now - first_token_;
  stats.drafted += progress.drafts.verified;
  stats.proposed += progress.drafts.proposed;
  count_round(stats.drafted_by_depth, progress.drafts.verified_depth);
  count_round(stats.proposed_by_depth, progress.drafts.proposed_depth);

  Update update{.id = progress.id};
  std::optional<FinishReason> reason;
  int accepted = 0;
  for (std::size_t i = 0; i < progress.picks.size() && !reason; ++i) {
    accepted = static_cast<int>(i);
    update.drafted_bytes = update.text.size();
    reason = take(progress.picks[i], i + 1 == progress.picks.size() ? progress.finish : Finish::kNone,
                  update.text);
  }
  stats.accepted += accepted;
  count_round(stats.accepted_by_depth, accepted);
  completion_.text += update.text;
  if (reason) {
    completion_.finish_reason = *reason;
    update.completion = std::move(completion_);
  }
  return update;
}

std::optional<FinishReason> Transcript::take(Pick pick, Finish finish, std::string& text) {
  if (!std::isfinite(pick.logprob)) {
    completion_.error =
        "the model gave logits that are not finite; its weights are damaged, so fetch them again";
    return FinishReason::kError;
  }
  completion_.token_ids.push_back(pick.token);
  completion_.logprobs.push_back(pick.logprob);
  if (detokenizer_) {
    if (finish != Finish::kStop) text += stops_.push(detokenizer_->push(pick.token));
    // A stop string can end in bytes that are held back. Twice the reach leaves room for what decoding
    // strips.
    if (finish != Finish::kNone || stops_.would_stop(detokenizer_->peek(2 * stops_.reach())))
      text += stops_.push(detokenizer_->flush());
  }
  if (stops_.stopped()) return FinishReason::kStop;
  if (finish == Finish::kNone) return std::nullopt;
  text += stops_.flush();
  return finish == Finish::kStop ? FinishReason::kStop : FinishReason::kLength;
}

}  // namespace forerun
