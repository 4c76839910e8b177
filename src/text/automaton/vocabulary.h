#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "forerun/token.h"

namespace forerun::automaton {

// A model's tokens, arranged for computing masks. Nearly all tokens are words or other plain text, and most
// states either allow all such tokens up to some length or reject them at their first byte. So tokens are
// sliced by shape and length: a slice that a state allows as a whole costs one OR of masks, and only the
// others' tries are walked.
struct Vocabulary {
  static constexpr int kShortBytes = 32;  // a slice has either no longer tokens, or only such

  // In preorder.
  struct TrieNode {
    std::int32_t subtree_end;
    std::int32_t depth;  // 0 for a token's first byte
    Token token;         // that ends here, or -1
    std::uint8_t byte;
  };
  struct Slice {
    int longest = 0;  // in bytes
    std::vector<TrieNode> trie;
    std::vector<std::uint32_t> mask;
  };
  struct Shape {
    // A DFA that all its tokens get through. State 0 rejects, and 1 is the start.
    std::vector<std::array<std::uint8_t, 256>> next;
    std::vector<Slice> slices;  // the shortest first
  };

  // A token without bytes is never allowed, unless it is an end token.
  Vocabulary(std::vector<std::string> token_bytes, std::vector<Token> ends);

  std::vector<std::string> bytes;
  std::vector<Token> end_tokens;
  std::size_t mask_words;
  std::vector<Shape> shapes;
};

}  // namespace forerun::automaton
