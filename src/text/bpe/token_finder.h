#pragma once

#include <bitset>
#include <string>
#include <vector>

#include "forerun/token.h"
#include "text/bpe/piece.h"

namespace forerun::bpe {

// A token that is recognised as a whole in the text, before any splitting into words.
struct AddedToken {
  Token id;
  std::string spelling;  // normalized, if it is looked for in normalized text
  bool is_normalized;
  bool single_word;  // no word character may touch it
  bool strip_left;   // it swallows the white space on that side
  bool strip_right;
};

// Finds added tokens: the leftmost first, and the longest of those that start there.
class TokenFinder {
 public:
  explicit TokenFinder(std::vector<AddedToken> tokens = {});

  // Appends the tokens that it finds, and passes on the text between them, all in order.
  void split(Piece piece, std::vector<Token>& tokens, const PieceSink& on_text) const;

 private:
  const AddedToken* longest_prefix(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // sorted by spelling
  std::bitset<256> first_bytes_;
};

}  // namespace forerun::bpe
