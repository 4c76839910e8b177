#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "text/bpe/normalizer.h"
#include "text/bpe/spec.h"
#include "text/bpe/token_finder.h"
#include "text/bpe/vocabulary.h"

namespace forerun::bpe {

// The "added_tokens" of tokenizer.json, as a layer over the model's vocabulary.
class AddedTokens {
 public:
  AddedTokens(const Spec& list, const Vocabulary& vocabulary, const Normalizer& normalizer);

  std::optional<Token> find(std::string_view content) const;
  std::optional<std::string_view> spelling(Token id) const;
  bool is_special(std::string_view spelling) const { return special_.contains(spelling); }
  const std::map<std::string, Token, std::less<>>& by_content() const { return ids_; }
  Token end() const { return spellings_.empty() ? 0 : spellings_.rbegin()->first + 1; }  // highest id + 1

  const TokenFinder& in_raw_text() const { return in_raw_text_; }
  const TokenFinder& in_normalized_text() const { return in_normalized_text_; }
  // Finds the tokens of in_normalized_text() by their original spelling, in text that is not yet normalized.
  const TokenFinder& before_normalization() const { return before_normalization_; }

 private:
  std::map<std::string, Token, std::less<>> ids_;
  std::map<Token, std::string> spellings_;
  std::set<std::string, std::less<>> special_;
  TokenFinder in_raw_text_;
  TokenFinder in_normalized_text_;
  TokenFinder before_normalization_;
};

}  // namespace forerun::bpe
