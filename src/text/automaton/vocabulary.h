#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "forerun/token.h"

namespace forerun::automaton {

// A model's tokens, arranged for computing masks. Nearly all tokens are words or other plain text, and most
// DFA states either allow all such tokens up to some length or reject them at their first byte. So tokens are
// grouped into slices by shape (a regex that they fit) and length. A slice that a state allows as a whole
// costs one OR of masks, and only the other slices' tries are walked.
struct Vocabulary {
  static constexpr int kShortBytes = 32;  // no slice mixes tokens up to this length with longer ones

  // A trie's nodes are stored in preorder.
  struct TrieNode {
    std::int32_t subtree_end;
    std::int32_t depth;  // 0 for a token's first byte
    Token token;         // the token that ends here, or -1
    std::uint8_t byte;
  };
  struct Slice {
    int longest = 0;  // the longest token's length in bytes
    std::vector<TrieNode> trie;
    std::vector<std::uint32_t> mask;
  };
  struct Shape {
    // The transitions of a DFA that rejects none of the shape's tokens. State 0 rejects, and 1 is the start.
    std::vector<std::array<std::uint8_t, 256>> next;
    std::vector<Slice> slices;  // the shortest first
  };

  // A token without bytes is never allowed, unless it is an EOS token.
  Vocabulary(std::vector<std::string> token_bytes, std::vector<Token> ends);

  std::vector<std::string> bytes;
  std::vector<Token> end_tokens;
  std::size_t mask_words;
  std::vector<Shape> shapes;
};

}  // namespace forerun::automaton
