#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/spec.h"
#include "text/bpe/vocabulary.h"

namespace forerun::bpe {

// BERT's WordPiece: a word is cut into the longest tokens that fit, from its start. A word that cannot be
// cut, or that is too long, becomes one unknown token.
class WordPiece {
 public:
  WordPiece(const Spec& model, const Vocabulary& vocabulary);

  void encode(const Vocabulary& vocabulary, std::string_view word, std::vector<Token>& tokens) const;

 private:
  std::string prefix_;  // marks a token that continues a word
  Token unknown_;
  std::size_t max_characters_;
};

}  // namespace forerun::bpe
