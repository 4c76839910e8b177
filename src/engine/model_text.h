#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "base/notices.h"
#include "forerun/request.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace forerun {

// What a model folder says about text: its tokenizer, chat template, end tokens and recommended sampling.
class ModelText {
 public:
  // `vocabulary` is the number of tokens that the weights have.
  ModelText(const std::filesystem::path& folder, int vocabulary, const Notify& notify);

  // Without one, prompts must be token ids and completions have no text.
  const std::optional<Tokenizer>& tokenizer() const { return tokenizer_; }
  bool has_chat_template() const { return chat_template_.has_value(); }
  // The union of those in config.json, generation_config.json and the tokenizer's files.
  const std::vector<Token>& eos_tokens() const { return eos_tokens_; }
  const SamplingParams& default_sampling() const { return default_sampling_; }
  bool samples_by_default() const { return samples_by_default_; }

  // At least one token, all of them in the weights' vocabulary.
  std::vector<Token> encode(const decltype(Request::prompt)& prompt) const;

 private:
  std::vector<Token> tokenize(const std::string& text, bool add_special_tokens) const;
  std::string render(const Chat& chat) const;

  int vocabulary_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  std::vector<Token> eos_tokens_;
  SamplingParams default_sampling_;
  bool samples_by_default_ = false;
};

}  // namespace forerun
