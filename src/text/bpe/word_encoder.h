#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/merges.h"
#include "text/bpe/tokenizer_file.h"
#include "text/bpe/vocabulary.h"
#include "text/bpe/word_piece.h"

namespace forerun::bpe {

// The "model" of tokenizer.json: turns one pre-tokenized word into tokens.
class WordEncoder {
 public:
  // Moves the vocabulary out of `file`.
  explicit WordEncoder(TokenizerFile& file);

  // Appends the word's tokens. A character with no token, no byte fallback and no unk_token is dropped.
  void encode(std::string_view word, std::vector<Token>& tokens) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }
  bool is_word_piece() const { return word_piece_.has_value(); }

 private:
  bool append_bytes(std::string_view character, std::vector<Token>& tokens) const;
  Token unknown_token() const;

  Vocabulary vocabulary_;
  std::optional<WordPiece> word_piece_;  // if set, it takes the place of all that follows
  Merges merges_;
  std::array<std::optional<Token>, 256> byte_tokens_;  // none without byte fallback
  std::optional<std::string> unknown_;
  bool fuse_unknown_ = false;
  bool ignore_merges_ = false;  // a word that is in the vocabulary becomes that one token
  bool merge_by_id_ = false;    // Forerun's own field, for vocabularies that come from tiktoken
};

}  // namespace forerun::bpe
