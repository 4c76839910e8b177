#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/token_spans.h"
#include "forerun/request.h"
#include "runtime/engine_core.h"
#include "text/detokenizer.h"
#include "text/reply/answer_stops.h"
#include "text/reply/parser.h"

namespace forerun {

// Settings for turning a request's tokens into text.
struct OutputOptions {
  SamplingParams params;
  bool continues_text = false;  // the output continues the prompt, so a leading space is kept
  std::shared_ptr<const ReplyRules> rules;
  std::vector<Token> shown;      // special tokens that stay in the text
  bool ends_after_call = false;  // parallel_tool_calls is off
};

// Detokenizes one request's output, checks its stops, and parses reasoning and tool calls. It takes a round's
// tokens one at a time, so text, ids, log-probabilities and counts all end at the token that completes a
// stop. Times are in seconds, on any one clock.
class OutputProcessor {
 public:
  // Without a tokenizer, the answer has no text. A request's choices share their prompt.
  OutputProcessor(std::shared_ptr<const std::vector<Token>> prompt, const std::optional<Tokenizer>& tokenizer,
                  std::vector<Token> end_tokens, OutputOptions output_options, int alternatives);

  void note_admission(double now, int cached);
  void add(const ScoredChunk& chunk);
  Update add(const Progress& progress, double now);

 private:
  ScoredToken scored(Token token, float logprob, const Score& score) const;
  std::optional<FinishReason> take(const Progress& progress, std::size_t index, Update& update);
  std::string text_of(Token token, Finish finish);
  void parse(std::string_view text, Update& update);
  void flush_parser(Update& update);
  void add_parts(const ReplyParts& parts, Update& update);
  std::string next_call_id(const std::string& name) const;
  bool has_called() const { return options_.ends_after_call && parser_->whole_calls() > 0; }

  std::shared_ptr<const std::vector<Token>> prompt_;
  std::optional<Tokenizer> tokenizer_;
  std::vector<Token> end_tokens_;
  OutputOptions options_;
  int alternatives_;
  std::optional<Detokenizer> detokenizer_;
  AnswerStops stops_;
  std::unique_ptr<ReplyParser> parser_;
  std::size_t parsed_bytes_ = 0;
  TokenSpans spans_;
  Ending ending_ = Ending::kCut;
  std::vector<ScoredToken> prompt_tokens_;
  Completion completion_;
  std::optional<double> admitted_;
  double first_token_ = 0;
};

}  // namespace forerun
