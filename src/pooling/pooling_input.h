#pragma once

#include <string>
#include <vector>

#include "load/model_text.h"
#include "load/pooling_spec.h"
#include "pooling/prompt_frame.h"

namespace forerun {

struct PoolingInput {
  std::vector<Token> tokens;
  int first_of_document = INT_MAX;  // from this token on, an encoder's token type is 1
  int dimensions = 0;               // of the result
};

// Tokenizes a text, or a query with a document, as the model was trained to see them. Threads may share one.
class PoolingTokenizer {
 public:
  PoolingTokenizer(const PoolingSpec& spec, const ModelText& text, const ModelFiles& files,
                   const std::optional<std::string>& chat_template);

  // Set for a language model that reranks.
  const std::optional<AnswerTokens>& answer() const { return answer_; }

  // The result has from 1 to `max_length` tokens. The caller fills in its dimensions.
  PoolingInput encode(const decltype(Request::prompt)& prompt, const PoolingParams& params,
                      int max_length) const;

 private:
  void read_frames(const ModelFiles& files, const std::optional<std::string>& chat_template);
  std::vector<Token> truncate_ids(std::vector<Token> ids, const TokenLimit& limit) const;
  PoolingInput encode_text(const std::string& text, const PoolingParams& params,
                           const TokenLimit& limit) const;
  std::vector<Token> encode_single(const std::string& text, const TokenLimit& limit) const;
  PoolingInput encode_pair(const std::string& query, const std::string& document,
                           const TokenLimit& limit) const;

  const PoolingSpec& spec_;
  const ModelText& text_;
  std::optional<AnswerTokens> answer_;
  std::string default_instruction_;
  // Both are unset if the model has no prompt, only special tokens such as [CLS].
  std::optional<PromptFrame> plain_frame_;
  std::optional<PromptFrame> instructed_frame_;  // its first text is an instruction
};

}  // namespace forerun
