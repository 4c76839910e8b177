#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "forerun/token.h"
#include "io/model_files.h"
#include "text/template_tokens.h"

namespace forerun {
namespace bpe {
struct Pipeline;
}

// The BPE or WordPiece tokenizer of a Hugging Face tokenizer.json, or of Kimi's tiktoken.model. Thread-safe.
class Tokenizer {
 public:
  // Refuses a file that is damaged or uses an unsupported component.
  explicit Tokenizer(const std::filesystem::path& tokenizer_json);
  // The name of the file that load() reads: tokenizer.json, else tiktoken.model. Nullopt without either.
  static std::optional<std::string> file_among(const ModelFiles& files);
  // Nullopt if the model has no tokenizer.
  static std::optional<Tokenizer> load(const ModelFiles& files);

  // `text` must be valid UTF-8. Special and other added tokens in it are recognised, except those that start
  // at one of the sorted `plain_offsets`. `add_special_tokens` adds the post-processor's tokens, such as BOS.
  // Throws PromptTooLong as soon as there are more than `most_tokens`.
  std::vector<Token> encode(std::string_view text, bool add_special_tokens,
                            std::span<const std::size_t> plain_offsets = {},
                            std::size_t most_tokens = SIZE_MAX) const;
  // The first `count` tokens that encode() gives without special tokens. It stops at the word that has the
  // last.
  std::vector<Token> encode_start(std::string_view text, std::size_t count,
                                  std::span<const std::size_t> plain_offsets = {}) const;

  const TemplateTokens& template_tokens() const;  // what `add_special_tokens` adds

  // The added tokens, as they are written in text before normalization.
  std::vector<std::string> added_tokens() const;

  // `token` is spelled as in the file: "<|im_end|>", "Ġthe".
  std::optional<Token> find(std::string_view token) const;

  bool is_special(Token token) const;
  // The bytes that a token, even a special one, adds in the middle of a text. Empty for an unknown id.
  std::string bytes_of(Token token) const;

  // The highest id + 1.
  int size() const;

  struct Difference {
    Token id;
    std::string own;
    std::string other;
  };
  // The first id that both vocabularies have and spell differently.
  std::optional<Difference> first_difference(const Tokenizer& other) const;

 private:
  friend class Detokenizer;

  Tokenizer(std::string text, const std::string& source, bool lowers_case = false);
  explicit Tokenizer(std::shared_ptr<const bpe::Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}

  std::optional<std::string_view> spelling(Token token) const;

  std::shared_ptr<const bpe::Pipeline> pipeline_;
};

}  // namespace forerun
