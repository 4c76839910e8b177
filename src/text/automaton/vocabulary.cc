#include "text/automaton/vocabulary.h"

#include <algorithm>

#include "text/automaton/regex.h"

namespace forerun::automaton {
namespace {

// A token belongs to the first shape that has a match starting with it. The third shape is plain text:
// nothing that ends a JSON string or starts a tag.
constexpr const char* kShapes[] = {"[a-zA-Z]+", " [a-zA-Z]+", R"([^\x00-\x1f"\\<]+)"};
constexpr int kSliceLengths[] = {4, 8, 12, 16, Vocabulary::kShortBytes, 64, kUnbounded};

Vocabulary::Shape shape_of(Expressions& expressions, Expr start) {
  Vocabulary::Shape shape;
  std::vector<Expr> states{kNothing, start};
  for (std::size_t i = 0; i < states.size(); ++i) {
    auto& row = shape.next.emplace_back();
    for (int byte = 0; byte < 256; ++byte) {
      const Expr next = expressions.derive(states[i], byte);
      row[byte] = std::ranges::find(states, next) - states.begin();
      if (row[byte] == states.size()) states.push_back(next);
    }
  }
  return shape;
}

bool has_shape(const std::string& text, const Vocabulary::Shape& shape) {
  int state = 1;
  for (std::size_t i = 0; i < text.size() && state != 0; ++i)
    state = shape.next[state][static_cast<unsigned char>(text[i])];
  return state != 0;
}

Vocabulary::Slice slice_of(std::vector<Token>& tokens, const Vocabulary& vocabulary) {
  const std::string* bytes = vocabulary.bytes.data();
  std::sort(tokens.data(), tokens.data() + tokens.size(),
            [&](Token a, Token b) { return bytes[a].compare(bytes[b]) < 0; });
  Vocabulary::Slice slice{.mask = std::vector<std::uint32_t>(vocabulary.mask_words)};
  std::vector<Vocabulary::TrieNode>& trie = slice.trie;
  std::vector<int> path;
  const auto close_down_to = [&](std::size_t depth) {
    for (; path.size() > depth; path.pop_back())
      trie[path.back()].subtree_end = static_cast<int>(trie.size());
  };
  for (const Token token : tokens) {
    const std::string& text = bytes[token];
    // The last byte always gets a node of its own, since two tokens may have the same bytes.
    std::size_t shared = 0;
    while (shared < path.size() && shared + 1 < text.size() &&
           trie[path[shared]].byte == static_cast<std::uint8_t>(text[shared]))
      ++shared;
    close_down_to(shared);
    for (std::size_t depth = shared; depth < text.size(); ++depth) {
      path.push_back(static_cast<int>(trie.size()));
      trie.push_back({0, static_cast<int>(depth), -1, static_cast<std::uint8_t>(text[depth])});
    }
    trie.back().token = token;
    slice.mask[token / 32] |= 1U << token % 32;
    slice.longest = std::max(slice.longest, static_cast<int>(text.size()));
  }
  close_down_to(0);
  return slice;
}

}  // namespace

Vocabulary::Vocabulary(std::vector<std::string> token_bytes, std::vector<Token> ends)
    : bytes(std::move(token_bytes)), end_tokens(std::move(ends)), mask_words((bytes.size() + 31) / 32) {
  Expressions expressions;
  Alphabet alphabet(expressions, Alphabet::Encoding::kUtf8);
  for (const char* pattern : kShapes)
    shapes.push_back(shape_of(expressions, compile_regex(pattern, alphabet)));
  shapes.push_back(shape_of(expressions, kAnything));

  std::vector<std::array<std::vector<Token>, std::size(kSliceLengths)>> members(shapes.size());
  for (const Token token : end_tokens) bytes[token].clear();
  for (Token token = 0; token < std::ssize(bytes); ++token) {
    const int size = static_cast<int>(bytes[token].size());
    if (size == 0) continue;
    int shape = 0;
    int slice = 0;
    while (!has_shape(bytes[token], shapes[shape])) ++shape;
    while (size > kSliceLengths[slice]) ++slice;
    members[shape][slice].push_back(token);
  }
  for (std::size_t shape = 0; shape < shapes.size(); ++shape) {
    for (std::vector<Token>& tokens : members[shape]) {
      if (!tokens.empty()) shapes[shape].slices.push_back(slice_of(tokens, *this));
    }
  }
}

}  // namespace forerun::automaton
