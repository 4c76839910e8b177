#pragma once

#include <bitset>
#include <span>
#include <string>
#include <vector>

#include "forerun/token.h"
#include "text/bpe/piece.h"

namespace forerun::bpe {

// An added token: one that is matched whole in the text, before pre-tokenization.
struct AddedToken {
  Token id;
  std::string spelling;  // normalized, if it is looked for in normalized text
  bool is_normalized;
  bool single_word;  // no word character may touch it
  bool strip_left;   // the match includes the white space on that side
  bool strip_right;
};

// Finds added tokens: the leftmost first, and the longest of those that start there.
class TokenFinder {
 public:
  explicit TokenFinder(std::vector<AddedToken> tokens = {});

  // Appends the added tokens that it finds, and passes the text between them to `on_text`, all in order. No
  // token is matched at one of the `plain` positions, which are sorted pointers into the piece.
  void split(Piece piece, std::vector<Token>& tokens, const PieceSink& on_text,
             std::span<const char* const> plain = {}) const;
  // The longest token that `text` starts with, or null. `text` must not be empty.
  const AddedToken* longest_prefix(std::string_view text) const;

 private:
  std::vector<AddedToken> tokens_;  // sorted by spelling
  std::bitset<256> first_bytes_;
};

}  // namespace forerun::bpe
