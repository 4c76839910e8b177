#pragma once

#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "text/automaton/expressions.h"

namespace forerun::automaton {

inline constexpr int kLastCodePoint = 0x10ffff;

// A set of code points, as inclusive ranges.
using CodePoints = std::vector<std::pair<int, int>>;

// Builds byte-level expressions for characters: as plain UTF-8, or with every escape of JSON strings.
class Alphabet {
 public:
  enum class Encoding { kUtf8, kJsonString };

  Alphabet(Expressions& expressions, Encoding encoding) : expressions_(expressions), encoding_(encoding) {}

  Expressions& expressions() const { return expressions_; }
  Expr one_of(const CodePoints& set);
  Expr any() { return one_of({{0, kLastCodePoint}}); }
  Expr text(std::string_view text);

 private:
  Expr utf8(int first, int last);
  Expr hex(int first, int last);
  Expr escape(int first, int last);

  Expressions& expressions_;
  Encoding encoding_;
  std::map<CodePoints, Expr> cache_;
};

}  // namespace forerun::automaton
