#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/generator.h"
#include "forerun/request.h"
#include "text/detokenizer.h"
#include "text/reply/parser.h"
#include "text/stop_strings.h"

namespace forerun {

// How a request's tokens become its answer.
struct Wording {
  SamplingParams params;
  bool continues_text = false;
  std::shared_ptr<const ReplyRules> rules;
  std::vector<Token> shown;  // special tokens that stay in the text
  bool ends_after_call = false;
};

// One request's output on the host. It takes a round's tokens one at a time, so that text, ids,
// log-probabilities and counts are all cut at the token that completes a stop. Times are seconds on any one
// clock.
class Transcript {
 public:
  // Without a tokenizer, the answer has no text.
  Transcript(std::vector<Token> prompt, const std::optional<Tokenizer>& tokenizer, Wording wording,
             int alternatives);

  void note_admission(double now, int cached);
  void add(const ScoredChunk& chunk);
  Update add(const Progress& progress, double now);

 private:
  ScoredToken scored(Token token, float logprob, const Score& score) const;
  std::optional<FinishReason> take(const Progress& progress, std::size_t index, Update& update);
  std::string text_of(Token token, Finish finish);

  Wording wording_;
  int alternatives_;
  std::optional<Detokenizer> detokenizer_;
  StopStrings stops_;
  std::unique_ptr<ReplyParser> parser_;
  std::vector<ScoredToken> prompt_tokens_;
  Completion completion_;
  std::optional<double> admitted_;
  double first_token_ = 0;
};

}  // namespace forerun
