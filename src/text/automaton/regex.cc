#include "text/automaton/regex.h"

#include <utf8proc.h>

#include <algorithm>
#include <optional>

#include "base/fail.h"
#include "text/utf8.h"

namespace forerun::automaton {
namespace {

constexpr std::size_t kMaxRegexBytes = 8 << 10;
constexpr int kMaxGroupDepth = 64;

[[noreturn]] void refuse(std::string_view what) {
  throw RegexError(fmt::format("a regular expression has {}", what));
}

CodePoints inverse(CodePoints set) {
  std::ranges::sort(set);
  CodePoints others;
  int next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) others.emplace_back(next, first - 1);
    next = std::max(next, last + 1);
  }
  if (next <= kLastCodePoint) others.emplace_back(next, kLastCodePoint);
  return others;
}

// The code points of a Unicode general category, such as L or Lu.
CodePoints category(std::string_view name) {
  static const std::map<std::string, CodePoints> all = [] {
    std::map<std::string, CodePoints> ranges;
    for (int first = 0, end = 0; first <= kLastCodePoint; first = end) {
      const utf8proc_category_t kind = utf8proc_category(first);
      while (end <= kLastCodePoint && utf8proc_category(end) == kind) ++end;
      ranges[utf8proc_category_string(first)].emplace_back(first, end - 1);
    }
    return ranges;
  }();
  CodePoints set;
  for (const auto& [each, ranges] : all) {
    if (each.starts_with(name)) set.insert(set.end(), ranges.begin(), ranges.end());
  }
  if (set.empty() || name.empty()) refuse("a \\p that is no general category");
  return inverse(inverse(set));  // sorted and merged
}

// A parsed subexpression. It is compiled at once unless it has an anchor or lookahead, which needs context.
struct Piece {
  enum class Kind { kPlain, kSequence, kChoice, kStart, kEnd, kAhead, kNotAhead };

  Kind kind = Kind::kPlain;
  Expr expr = kEmpty;
  std::vector<Piece> parts;
};

class RegexCompiler {
 public:
  RegexCompiler(std::string_view pattern, Alphabet& alphabet, RegexMode mode)
      : text_(decode_utf8(pattern)),
        rest_(text_),
        alphabet_(alphabet),
        e_(alphabet.expressions()),
        mode_(mode) {}

  Expr compile() {
    const Piece root = choice(0);
    if (!rest_.empty()) refuse("a ) without its (");
    if (mode_ == RegexMode::kWhole) return followed_by(root, kEmpty, true);
    return e_.any_of({followed_by(root, kAnything, true),
                      e_.sequence(e_.repeat(alphabet_.any(), 1), followed_by(root, kAnything, false))});
  }

 private:
  using Kind = Piece::Kind;

  // Matches `piece` and then `rest`. `is_at_start` says that no text comes before it, so ^ holds.
  Expr followed_by(const Piece& piece, Expr rest, bool is_at_start) {
    switch (piece.kind) {
      case Kind::kPlain:
        return e_.sequence(piece.expr, rest);
      case Kind::kStart:
        return is_at_start ? rest : kNothing;
      case Kind::kEnd:
        return e_.is_nullable(rest) ? kEmpty : kNothing;
      case Kind::kAhead:
      case Kind::kNotAhead: {
        const Expr ahead = followed_by(piece.parts[0], kAnything, is_at_start);
        return e_.all_of({rest, piece.kind == Kind::kAhead ? ahead : e_.complement(ahead)});
      }
      case Kind::kChoice: {
        std::vector<Expr> options;
        options.reserve(piece.parts.size());
        for (const Piece& part : piece.parts) options.push_back(followed_by(part, rest, is_at_start));
        return e_.any_of(options);
      }
      case Kind::kSequence:
        break;
    }
    const auto first_text = std::ranges::find_if(piece.parts, [](const Piece& part) {
      return part.kind == Kind::kPlain || part.kind == Kind::kSequence || part.kind == Kind::kChoice;
    });
    for (auto part = piece.parts.end(); part != piece.parts.begin();) {
      --part;
      rest = followed_by(*part, rest, is_at_start && part <= first_text);
    }
    return rest;
  }

  bool take(std::u32string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  int next() {
    if (rest_.empty()) refuse("an unfinished group, class or escape");
    const char32_t point = rest_[0];
    rest_.remove_prefix(1);
    return static_cast<int>(point);
  }

  Piece combine(Kind kind, std::vector<Piece> parts) {
    if (parts.size() == 1) return std::move(parts[0]);
    std::vector<Expr> plain;
    for (const Piece& part : parts) {
      if (part.kind != Kind::kPlain) return {kind, kEmpty, std::move(parts)};
      plain.push_back(part.expr);
    }
    return {.expr = kind == Kind::kChoice ? e_.any_of(plain) : e_.sequence(plain)};
  }

  Piece choice(int depth) {
    if (depth > kMaxGroupDepth) refuse("groups that nest too deeply");
    std::vector<Piece> options;
    do {
      std::vector<Piece> parts;
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') parts.push_back(quantified(atom(depth)));
      options.push_back(combine(Kind::kSequence, std::move(parts)));
    } while (take(U"|"));
    return combine(Kind::kChoice, std::move(options));
  }

  std::optional<int> count() {
    std::optional<int> value;
    while (!rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9')
      value = std::min<std::int64_t>(value.value_or(0) * std::int64_t{10} + next() - '0', kUnbounded);
    return value;
  }

  std::optional<std::pair<int, int>> quantifier() {
    if (take(U"*")) return std::pair(0, kUnbounded);
    if (take(U"+")) return std::pair(1, kUnbounded);
    if (take(U"?")) return std::pair(0, 1);
    const std::u32string_view before = rest_;
    if (take(U"{")) {
      const std::optional<int> min = count();
      const std::optional<int> max = take(U",") ? count() : min;
      if ((min || max) && take(U"}")) return std::pair(min.value_or(0), max.value_or(kUnbounded));
    }
    rest_ = before;  // a brace that starts no quantifier is a literal
    return std::nullopt;
  }

  Piece quantified(Piece piece) {
    const auto bounds = quantifier();
    if (!bounds) return piece;
    take(U"?");  // a lazy quantifier matches the same texts
    const auto [min, max] = *bounds;
    if (min > max) refuse("a count whose bounds are out of order");
    if (piece.kind == Kind::kPlain) return {.expr = e_.repeat(piece.expr, min, max)};
    if (min != 0 || max != 1) refuse("an anchor or a lookahead that is repeated");
    return combine(Kind::kChoice, {std::move(piece), {}});
  }

  Piece atom(int depth) {
    if (take(U"^") || take(U"\\A")) return {Kind::kStart};
    if (take(U"$") || take(U"\\Z") || take(U"\\z")) return {Kind::kEnd};
    if (take(U"(")) return group(depth);
    if (quantifier()) refuse("a quantifier with nothing to repeat");
    if (rest_.starts_with(U"\\b")) refuse("a word boundary");
    if (take(U".")) {
      const CodePoints breaks{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
      return {.expr = mode_ == RegexMode::kWhole ? alphabet_.any() : alphabet_.one_of(inverse(breaks))};
    }
    return {.expr = alphabet_.one_of(take(U"[") ? character_class() : character())};
  }

  Piece group(int depth) {
    if (take(U"?<=") || take(U"?<!")) refuse("a lookbehind");
    const Kind kind = take(U"?=") ? Kind::kAhead : take(U"?!") ? Kind::kNotAhead : Kind::kPlain;
    if (take(U"?<") || take(U"?P<")) {
      while (!take(U">")) next();
    } else if (!take(U"?:") && take(U"?")) {
      refuse("flags or an unknown kind of group");
    }
    Piece body = choice(depth + 1);
    next();  // the closing parenthesis
    if (kind == Kind::kPlain) return body;
    return {kind, kEmpty, {std::move(body)}};
  }

  CodePoints character_class() {
    const auto is_single = [](const CodePoints& set) {
      return set.size() == 1 && set[0].first == set[0].second;
    };
    const bool is_negated = take(U"^");
    CodePoints set;
    while (!take(U"]")) {
      if (take(U"[:")) refuse("a POSIX class");
      CodePoints item = character();
      if (is_single(item) && !rest_.starts_with(U"-]") && take(U"-")) {
        const CodePoints last = character();
        if (!is_single(last) || last[0].first < item[0].first) refuse("a range that is out of order");
        item[0].second = last[0].first;
      }
      e_.spend(item.size());
      set.insert(set.end(), item.begin(), item.end());
    }
    return is_negated ? inverse(set) : inverse(inverse(set));
  }

  CodePoints character() {
    int point = next();
    if (point != '\\') return {{point, point}};
    point = next();
    const auto named = [&](const CodePoints& set) { return point < 'a' ? inverse(set) : set; };
    if (point == 'd' || point == 'D') return named({{'0', '9'}});
    if (point == 'w' || point == 'W') return named({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
    if (point == 's' || point == 'S') {
      return named({{'\t', '\r'},
                    {' ', ' '},
                    {0xa0, 0xa0},
                    {0x1680, 0x1680},
                    {0x2000, 0x200a},
                    {0x2028, 0x2029},
                    {0x202f, 0x202f},
                    {0x205f, 0x205f},
                    {0x3000, 0x3000},
                    {0xfeff, 0xfeff}});
    }
    if (point == 'p' || point == 'P') {
      std::string name;
      if (!take(U"{")) return named(category(name += static_cast<char>(next())));
      while (!take(U"}")) name += static_cast<char>(next());
      return named(category(name));
    }
    point = escaped(point);
    return {{point, point}};
  }

  int escaped(int letter) {
    for (const char* pair : {"n\n", "r\r", "t\t", "f\f", "v\v", "b\b", "a\a", "e\x1b", "0"}) {
      if (letter == pair[0]) return pair[1];
    }
    if (letter == 'c') return next() % 32;
    if (letter == 'x') return hexadecimal(2);
    if (letter == 'U') return hexadecimal(8);
    if (letter == 'u') {
      const int unit = hexadecimal(4);
      if (unit >> 10 != 0xd800 >> 10 || !take(U"\\u")) return unit;
      return 0x10000 + ((unit & 0x3ff) << 10) + (hexadecimal(4) & 0x3ff);
    }
    if (letter < 128 && std::isalnum(letter) != 0) refuse("a backreference or an unknown escape");
    return letter;
  }

  // Reads `digits` hexadecimal digits, or any number of them in braces.
  int hexadecimal(int digits) {
    const bool has_braces = take(U"{");
    int value = 0;
    while (has_braces ? !take(U"}") : digits-- > 0) {
      const int digit = next();
      if (digit >= 128 || std::isxdigit(digit) == 0) refuse("a malformed hexadecimal escape");
      value = value * 16 + (digit <= '9' ? digit - '0' : std::tolower(digit) - 'a' + 10);
      if (value > kLastCodePoint) refuse("an escape beyond Unicode");
    }
    return value;
  }

  std::u32string text_;
  std::u32string_view rest_;
  Alphabet& alphabet_;
  Expressions& e_;
  RegexMode mode_;
};

}  // namespace

Expr compile_regex(std::string_view pattern, Alphabet& alphabet, RegexMode mode) {
  if (pattern.size() > kMaxRegexBytes)
    refuse(fmt::format("{} bytes, and the most is {}", pattern.size(), kMaxRegexBytes));
  return RegexCompiler(pattern, alphabet, mode).compile();
}

}  // namespace forerun::automaton
