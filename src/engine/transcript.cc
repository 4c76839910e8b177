#include "engine/transcript.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace forerun {
namespace {

void count_round(std::vector<int>& by_depth, int depth) {
  if (std::ssize(by_depth) < depth) by_depth.resize(depth);
  for (int i = 0; i < depth; ++i) ++by_depth[i];
}

}  // namespace

Transcript::Transcript(std::vector<Token> prompt, const std::optional<Tokenizer>& tokenizer, Wording wording,
                       int alternatives)
    : wording_(std::move(wording)),
      alternatives_(alternatives),
      stops_(wording_.params.stop),
      parser_(parse_reply(*wording_.rules)),
      completion_{.prompt_token_ids = std::move(prompt)} {
  if (tokenizer) detokenizer_.emplace(*tokenizer, wording_.continues_text);
}

void Transcript::note_admission(double now, int cached) {
  if (admitted_) return;
  admitted_ = now;
  completion_.stats.cached_tokens = cached;
}

ScoredToken Transcript::scored(Token token, float logprob, const Score& score) const {
  ScoredToken result{token, logprob};
  for (const Pick& pick : std::span(score.alternatives, alternatives_))
    result.alternatives.push_back({pick.token, pick.logprob});
  return result;
}

void Transcript::add(const ScoredChunk& chunk) {
  prompt_tokens_.resize(chunk.position - 1);
  for (const Score& score : chunk.scores)
    prompt_tokens_.push_back(
        scored(completion_.prompt_token_ids[prompt_tokens_.size() + 1], score.logprob, score));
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

  Update update{.id = progress.id,
                .drafted = progress.drafts.verified,
                .prompt_tokens = std::exchange(prompt_tokens_, {})};
  std::optional<FinishReason> reason;
  int accepted = 0;
  for (std::size_t i = 0; i < progress.picks.size() && !reason; ++i) {
    accepted = static_cast<int>(i);
    update.drafted_bytes = update.text.size();
    update.drafted_part_bytes = 0;
    for (const ReplyPart& part : update.parts) update.drafted_part_bytes += part.text.size();
    reason = take(progress, i, update);
  }
  stats.accepted += accepted;
  count_round(stats.accepted_by_depth, accepted);
  completion_.text += update.text;
  completion_.ends_inside_call = parser_->is_in_call();
  if (reason) parser_->flush(update.parts);
  for (const ReplyPart& part : update.parts) add_part(completion_.parts, part.kind, part.text);
  if (reason) {
    completion_.finish_reason = *reason;
    update.completion = std::move(completion_);
  }
  return update;
}

std::optional<FinishReason> Transcript::take(const Progress& progress, std::size_t index, Update& update) {
  const auto [token, logprob] = progress.picks[index];
  const bool is_last = index + 1 == progress.picks.size();
  if (!std::isfinite(logprob)) {
    completion_.error =
        "the model gave logits that are not finite; its weights are damaged, so fetch them again";
    return FinishReason::kError;
  }
  if (is_last && progress.failure != nullptr) {
    completion_.error = progress.failure;
    completion_.blames_request = true;
    return FinishReason::kError;
  }
  update.tokens.push_back(alternatives_ > 0 ? scored(token, logprob, progress.scores[index])
                                            : ScoredToken{token, logprob});
  completion_.token_ids.push_back(token);
  completion_.logprobs.push_back(logprob);
  if (alternatives_ > 0) completion_.alternatives.push_back(update.tokens.back().alternatives);

  Finish finish = is_last ? progress.finish : Finish::kNone;
  if (std::ranges::count(wording_.params.stop_token_ids, token) > 0) {
    finish = Finish::kStop;
    completion_.stopped_by = token;
  }
  const std::string text = text_of(token, finish);
  update.text += text;
  const bool was_thinking = parser_->is_thinking();
  const auto has_called = [&] { return wording_.ends_after_call && parser_->whole_calls() > 0; };
  for (std::size_t i = 0; i < text.size() && !has_called(); ++i) parser_->push({&text[i], 1}, update.parts);
  if (was_thinking || parser_->is_thinking()) ++completion_.stats.reasoning_tokens;

  if (stops_.stopped()) completion_.stopped_by = stops_.found();
  if (stops_.stopped() || has_called()) return FinishReason::kStop;
  if (finish == Finish::kNone) return std::nullopt;
  return finish == Finish::kLength ? FinishReason::kLength : FinishReason::kStop;
}

std::string Transcript::text_of(Token token, Finish finish) {
  if (!detokenizer_) return "";
  const SamplingParams& params = wording_.params;
  const bool may_stop = std::ssize(completion_.token_ids) > params.min_tokens;
  std::string text;
  const auto pass = [&](const std::string& piece) { text += may_stop ? stops_.push(piece) : piece; };
  if (finish != Finish::kStop || params.include_stop_str_in_output)
    pass(detokenizer_->push(token,
                            !params.skip_special_tokens || std::ranges::count(wording_.shown, token) > 0));
  // A stop string can end in bytes that are held back. Twice the reach leaves room for what decoding strips.
  if (finish != Finish::kNone || (may_stop && stops_.would_stop(detokenizer_->peek(2 * stops_.reach()))))
    pass(detokenizer_->flush());
  if (finish != Finish::kNone) text += stops_.flush();
  return params.include_stop_str_in_output ? text + stops_.found() : text;
}

}  // namespace forerun
