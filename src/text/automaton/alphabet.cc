#include "text/automaton/alphabet.h"

#include <algorithm>
#include <functional>

#include "text/utf8.h"

namespace forerun::automaton {
namespace {

// Returns the expression for one digit in [first, last]. `place` is 0 for the last digit.
using SpellDigit = std::function<Expr(int place, int first, int last)>;

// The numbers from `first` to `last`, written with `count` digits of `bits` bits.
Expr digit_range(Expressions& e, int first, int last, int count, int bits, const SpellDigit& digit) {
  if (first > last) return kNothing;
  if (count-- == 0) return kEmpty;
  const int shift = count * bits;
  const int rest = (1 << shift) - 1;
  const auto part = [&](int low, int high) {
    if (low > high) return kNothing;
    return e.sequence(digit(count, low >> shift, high >> shift),
                      digit_range(e, low & rest, high & rest, count, bits, digit));
  };
  if (first >> shift == last >> shift) return part(first, last);
  const int begin = (first + rest) & ~rest;
  const int end = (last + 1) & ~rest;
  return e.any_of({part(first, begin - 1), part(begin, end - 1), part(end, last)});
}

}  // namespace

Expr Alphabet::utf8(int first, int last) {
  struct Form {
    int first, last, bytes, lead;
  };
  constexpr Form kForms[] = {{0, 0x7f, 1, 0},
                             {0x80, 0x7ff, 2, 0xc0},
                             {0x800, 0xd7ff, 3, 0xe0},
                             {0xe000, 0xffff, 3, 0xe0},
                             {0x10000, kLastCodePoint, 4, 0xf0}};
  std::vector<Expr> options;
  for (const Form& form : kForms) {
    options.push_back(digit_range(expressions_, std::max(first, form.first), std::min(last, form.last),
                                  form.bytes, 6, [&](int place, int low, int high) {
                                    const bool is_lead = place == form.bytes - 1;
                                    const int base = is_lead ? form.lead : 0x80;
                                    return expressions_.bytes(base + low, base + high, is_lead);
                                  }));
  }
  return expressions_.any_of(options);
}

// Matches "u" and four hexadecimal digits.
Expr Alphabet::hex(int first, int last) {
  Expressions& e = expressions_;
  return e.sequence(e.bytes('u', 'u', 0), digit_range(e, first, last, 4, 4, [&](int, int low, int high) {
                      return e.any_of({e.bytes('0' + low, '0' + std::min(high, 9), 0),
                                       e.bytes('a' + std::max(low - 10, 0), 'a' + high - 10, 0),
                                       e.bytes('A' + std::max(low - 10, 0), 'A' + high - 10, 0)});
                    }));
}

// Matches a JSON escape after its backslash. Surrogates are allowed only in pairs.
Expr Alphabet::escape(int first, int last) {
  Expressions& e = expressions_;
  const auto surrogate = [&](int place, int low, int high) {
    return place == 1 ? hex(0xd800 + low, 0xd800 + high)
                      : e.sequence(e.bytes('\\', '\\', 0), hex(0xdc00 + low, 0xdc00 + high));
  };
  std::vector<Expr> options{hex(first, std::min(last, 0xd7ff)),
                            hex(std::max(first, 0xe000), std::min(last, 0xffff)),
                            digit_range(e, std::max(first - 0x10000, 0), last - 0x10000, 2, 10, surrogate)};
  for (const char* pair : {"\"\"", "\\\\", "//", "\bb", "\ff", "\nn", "\rr", "\tt"}) {
    if (first <= pair[0] && pair[0] <= last) options.push_back(e.bytes(pair[1], pair[1], 0));
  }
  return e.any_of(options);
}

Expr Alphabet::one_of(const CodePoints& set) {
  if (const auto found = cache_.find(set); found != cache_.end()) return found->second;
  std::vector<Expr> plain;
  std::vector<Expr> escapes;
  for (const auto& [first, last] : set) {
    if (encoding_ == Encoding::kUtf8) {
      plain.push_back(utf8(first, last));
      continue;
    }
    for (const auto& [low, high] : CodePoints{{' ', '!'}, {'#', '['}, {']', kLastCodePoint}})
      plain.push_back(utf8(std::max(first, low), std::min(last, high)));
    escapes.push_back(escape(first, last));
  }
  plain.push_back(expressions_.sequence(expressions_.bytes('\\', '\\'), expressions_.any_of(escapes)));
  return cache_[set] = expressions_.any_of(plain);
}

Expr Alphabet::text(std::string_view text) {
  std::vector<Expr> characters;
  for (const char32_t point : decode_utf8(text)) characters.push_back(one_of({{point, point}}));
  return expressions_.sequence(characters);
}

}  // namespace forerun::automaton
