#include "engine/output_processor.h"

#include <fmt/core.h>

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

OutputProcessor::OutputProcessor(std::shared_ptr<const std::vector<Token>> prompt,
                                 const std::optional<Tokenizer>& tokenizer, std::vector<Token> end_tokens,
                                 OutputOptions output_options, int alternatives)
    : prompt_(std::move(prompt)),
      tokenizer_(tokenizer),
      end_tokens_(std::move(end_tokens)),
      options_(std::move(output_options)),
      alternatives_(alternatives),
      stops_(options_.params.stop, *options_.rules),
      parser_(parse_reply(*options_.rules)) {
  if (tokenizer) detokenizer_.emplace(*tokenizer, options_.continues_text);
}

void OutputProcessor::note_admission(double now, int cached) {
  if (admitted_) return;
  admitted_ = now;
  completion_.stats.cached_tokens = cached;
}

ScoredToken OutputProcessor::scored(Token token, float logprob, const Score& score) const {
  ScoredToken result{token, logprob};
  result.alternatives.reserve(alternatives_);
  for (const SampledToken& sample : std::span(score.alternatives, alternatives_))
    result.alternatives.push_back({sample.token, sample.logprob});
  return result;
}

void OutputProcessor::add(const ScoredChunk& chunk) {
  prompt_tokens_.resize(chunk.position - 1);
  for (const Score& score : chunk.scores)
    prompt_tokens_.push_back(scored((*prompt_)[prompt_tokens_.size() + 1], score.logprob, score));
}

Update OutputProcessor::add(const Progress& progress, double now) {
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
  for (std::size_t i = 0; i < progress.samples.size() && !reason; ++i) {
    accepted = static_cast<int>(i);
    update.drafted_bytes = update.text.size();
    update.drafted_part_bytes = 0;
    for (const ReplyPart& part : update.parts) update.drafted_part_bytes += part.text.size();
    reason = take(progress, i, update);
  }
  stats.accepted += accepted;
  count_round(stats.accepted_by_depth, accepted);
  completion_.text += update.text;
  if (reason) flush_parser(update);
  for (const ReplyPart& part : update.parts) add_part(completion_.parts, part.kind, part.text);
  if (reason) {
    completion_.finish_reason = *reason;
    completion_.ends_inside_call = parser_->is_in_call();
    completion_.prompt_token_ids = *prompt_;
    update.completion = std::move(completion_);
  }
  return update;
}

std::optional<FinishReason> OutputProcessor::take(const Progress& progress, std::size_t index,
                                                  Update& update) {
  const auto [token, logprob] = progress.samples[index];
  const bool is_last = index + 1 == progress.samples.size();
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
  if (std::ranges::count(options_.params.stop_token_ids, token) > 0) {
    finish = Finish::kStop;
    completion_.stopped_by = token;
  }
  const std::string text = text_of(token, finish);
  update.text += text;
  const bool was_thinking = parser_->is_thinking();
  parse(text, update);
  if (was_thinking || parser_->is_thinking()) ++completion_.stats.reasoning_tokens;

  if (stops_.stopped()) completion_.stopped_by = stops_.found();
  if (stops_.stopped() || has_called()) return FinishReason::kStop;
  if (finish == Finish::kNone) return std::nullopt;
  if (finish == Finish::kStop && std::ranges::count(end_tokens_, token) > 0) ending_ = Ending::kByModel;
  return finish == Finish::kLength ? FinishReason::kLength : FinishReason::kStop;
}

std::string OutputProcessor::text_of(Token token, Finish finish) {
  if (!tokenizer_ || !detokenizer_) return "";
  const SamplingParams& params = options_.params;
  const bool may_stop = std::ssize(completion_.token_ids) > params.min_tokens;
  const bool is_shown = (finish != Finish::kStop || params.include_stop_str_in_output) &&
                        (!params.skip_special_tokens || !tokenizer_->is_special(token) ||
                         std::ranges::count(options_.shown, token) > 0);
  std::string decoded = is_shown ? detokenizer_->push(token, true) : "";
  std::string text = stops_.push(decoded, may_stop);
  // A stop string may end in bytes that the detokenizer holds back. Decoding strips some, so peek at more.
  if (finish != Finish::kNone || (may_stop && stops_.would_stop(detokenizer_->peek(2 * stops_.reach())))) {
    const std::string rest = detokenizer_->flush();
    decoded += rest;
    text += stops_.push(rest, may_stop);
  }
  spans_.add(is_shown ? tokenizer_->bytes_of(token) : "", decoded);
  if (finish != Finish::kNone) text += stops_.flush(may_stop);
  return params.include_stop_str_in_output ? text + stops_.found() : text;
}

void OutputProcessor::parse(std::string_view text, Update& update) {
  ReplyParts parts;
  for (std::size_t i = 0; i < text.size() && !has_called(); ++i) {
    parts.clear();
    parser_->push(text.substr(i, 1), parts);
    ++parsed_bytes_;
    add_parts(parts, update);
  }
}

void OutputProcessor::flush_parser(Update& update) {
  if (has_called()) return;  // the parser holds the start of a second call
  ReplyParts parts;
  parser_->flush(ending_, parts);
  // Tool calls that are recognized only at the end arrive together, so drop all but the first.
  for (std::size_t i = 0, calls = 0; i < parts.size() && options_.ends_after_call; ++i) {
    if (parts[i].kind == ReplyPart::Kind::kCall && ++calls == 2) parts.resize(i);
  }
  add_parts(parts, update);
}

// An id of nine characters is a hash of the prompt plus the call's index, so it differs from the ids of
// earlier turns.
std::string OutputProcessor::next_call_id(const std::string& name) const {
  const int index = static_cast<int>(completion_.call_ids.size());
  if (options_.rules->syntax->id_form == IdForm::kNamed)
    return named_call_id(name, options_.rules->earlier_calls + index);
  const std::string_view prompt(reinterpret_cast<const char*>(prompt_->data()),
                                prompt_->size() * sizeof(Token));
  return fmt::format("{:09x}", (std::hash<std::string_view>()(prompt) + index) & 0xF'FFFF'FFFF);
}

// `parts` is the parser's output for one byte, or for its final flush.
void OutputProcessor::add_parts(const ReplyParts& parts, Update& update) {
  for (const auto& [kind, text] : parts) {
    add_part(update.parts, kind, text);
    update.part_tokens.resize(update.parts.size());
    if (kind == ReplyPart::Kind::kCall && options_.rules->syntax->id_form != IdForm::kAny)
      update.call_ids.push_back(completion_.call_ids.emplace_back(next_call_id(text)));
    if (kind != ReplyPart::Kind::kContent) continue;
    const std::size_t end = parsed_bytes_ - parser_->held_bytes();
    spans_.take(end - std::min(text.size(), end), end, update.part_tokens.back());
  }
}

}  // namespace forerun
