#include "text/bpe/word_piece.h"

#include <algorithm>

#include "text/bpe/characters.h"
#include "text/utf8.h"

namespace forerun::bpe {

WordPiece::WordPiece(const Spec& model, const Vocabulary& vocabulary)
    : prefix_(model["continuing_subword_prefix"].text()),
      unknown_(vocabulary.find(model["unk_token"].text()).value_or(-1)),
      max_characters_(model["max_input_chars_per_word"].integer()) {
  // Cutting a word takes cubic time in its length.
  constexpr std::size_t kLongestWord = 1000;
  if (unknown_ < 0) model["unk_token"].refuse("model.vocab must have it");
  if (max_characters_ > kLongestWord)
    model["max_input_chars_per_word"].refuse("the most is " + std::to_string(kLongestWord));
}

void WordPiece::encode(const Vocabulary& vocabulary, std::string_view word,
                       std::vector<Token>& tokens) const {
  if (count_characters(word) > max_characters_) return tokens.push_back(unknown_);
  const std::size_t first = tokens.size();
  std::string piece;
  for (std::size_t start = 0, end = 0; start < word.size(); start = end) {
    piece.assign(start > 0 ? prefix_ : "").append(word.substr(start));
    std::optional<Token> token;
    for (end = word.size(); end > start && !(token = vocabulary.find(piece));) {
      const std::size_t last = character_before(word, end).size;
      piece.resize(piece.size() - last);
      end -= last;
    }
    if (!token) {
      tokens.resize(first);
      return tokens.push_back(unknown_);
    }
    tokens.push_back(*token);
  }
}

}  // namespace forerun::bpe
