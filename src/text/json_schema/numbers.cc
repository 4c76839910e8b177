#include "text/json_schema/numbers.h"

#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "text/automaton/regex.h"

namespace forerun::json_schema {
namespace {

using namespace automaton;

constexpr int kMaxDivisor = 100'000;  // each remainder is a DFA state
constexpr int kMaxDivisorPlaces = 9;
constexpr int kMaxExponent = 30;
constexpr int kExactDigits = 15;  // a longer number may stop being a multiple when rounded to a double

// Expressions for the decimals above and equal to some number. They assume well-formed input.
struct Comparison {
  Expr above;
  Expr equal;
};

Comparison compare_unsigned(Expressions& e, std::string_view text) {
  const std::string_view whole = text.substr(0, text.find('.'));
  const Expr digit = e.bytes('0', '9');
  const Expr point = e.bytes('.', '.');
  const Expr zeros = e.repeat(e.bytes('0', '0'));
  const Expr any_fraction = e.optional(e.sequence(point, kAnything));
  const int size = static_cast<int>(whole.size());

  Comparison rest{e.sequence({zeros, e.bytes('1', '9'), kAnything}), zeros};
  if (whole == text) rest = {e.sequence(point, rest.above), e.optional(e.sequence(point, zeros))};
  for (int i = static_cast<int>(text.size()) - 1; i >= 0; --i) {
    const Expr same = e.bytes(text[i], text[i]);
    const Expr after =
        i < size ? e.sequence(e.repeat(digit, size - i - 1, size - i - 1), any_fraction) : kAnything;
    const Expr greater = i == size ? kNothing : e.sequence(e.bytes(text[i] + 1, '9'), after);
    rest = {e.any_of({greater, e.sequence(same, rest.above)}), e.sequence(same, rest.equal)};
  }
  return {e.any_of({rest.above, e.sequence(e.repeat(digit, size + 1), any_fraction)}), rest.equal};
}

Comparison compare(Expressions& e, std::string_view text) {
  if (!text.starts_with('-')) return compare_unsigned(e, text);
  const Expr minus = e.bytes('-', '-');
  const auto [above, equal] = compare_unsigned(e, text.substr(1));
  return {e.complement(e.sequence(minus, e.any_of({above, equal}))), e.sequence(minus, equal)};
}

// The value of `minimum`, `exclusiveMinimum` or one of their opposites.
struct Bound {
  const Json& value;
  bool is_lower;
  bool is_exclusive;
};

std::vector<Bound> bounds_of(const Term& term) {
  std::vector<Bound> bounds;
  for (const Json* part : term.parts) {
    for (const bool is_lower : {true, false}) {
      const Json* plain = keyword(*part, is_lower ? "minimum" : "maximum");
      const Json* exclusive = keyword(*part, is_lower ? "exclusiveMinimum" : "exclusiveMaximum");
      // Draft 4 has a flag in place of a bound.
      if (plain != nullptr) bounds.push_back({*plain, is_lower, exclusive != nullptr && *exclusive == true});
      if (exclusive != nullptr && exclusive->is_number()) bounds.push_back({*exclusive, is_lower, true});
    }
  }
  return bounds;
}

Expr within(Expressions& e, const Bound& bound, bool has_fractions) {
  // JSON parsers round to a double, so 0.99999999999999999 would violate an exclusive maximum of 1.
  if (bound.is_exclusive && has_fractions) {
    const double limit =
        bound.is_lower ? std::numeric_limits<double>::max() : std::numeric_limits<double>::lowest();
    return within(e, {std::nextafter(bound.value.get<double>(), limit), bound.is_lower, false}, true);
  }
  const auto [above, equal] = compare(e, decimal(bound.value));
  const Expr upper = bound.is_lower != bound.is_exclusive ? e.any_of({above, equal}) : above;
  return bound.is_lower ? upper : e.complement(upper);
}

// Numbers such as 2.5e-7, for each power of ten whose whole decade is within the bounds.
Expr scientific(const std::vector<Bound>& bounds, Alphabet& alphabet) {
  Expressions& e = alphabet.expressions();
  std::vector<Expr> options;
  for (const int sign : {1, -1}) {
    std::string exponents;
    for (int power = -kMaxExponent; power <= kMaxExponent; ++power) {
      const double first = sign * std::stod(fmt::format("1e{}", power));
      const double last = sign * std::stod(fmt::format("1e{}", power + 1));
      const bool fits = std::ranges::all_of(bounds, [&](const Bound& bound) {
        const double value = bound.value.get<double>();
        const double nearest = bound.is_lower ? std::min(first, last) : std::max(first, last);
        return nearest == value ? !bound.is_exclusive : (nearest > value) == bound.is_lower;
      });
      if (fits) exponents += fmt::format("|{}0?{}", power < 0 ? "-" : "\\+?", std::abs(power));
    }
    if (exponents.empty()) continue;
    options.push_back(compile_regex(
        fmt::format(R"({}[1-9](\.\d+)?[eE]({}))", sign < 0 ? "-" : "", exponents.substr(1)), alphabet));
  }
  return e.any_of(options);
}

// Matches multiples of `step`. For 0.25: with 2, 1 or 0 decimals, the digits are a multiple of 25, 5 or 1.
Expr multiples(Expressions& e, const Json& step, Gaps& gaps) {
  std::string digits = decimal(step);
  const std::size_t point = digits.find('.');
  const int places = point == std::string::npos ? 0 : static_cast<int>(digits.size() - point - 1);
  std::erase(digits, '.');
  const double scaled = std::stod(digits);
  if (scaled <= 0 || scaled > kMaxDivisor || places > kMaxDivisorPlaces) {
    gaps.insert(fmt::format("a multipleOf of {}", dump_json(step)));
    return kAnything;
  }
  const Expr whole = e.sequence(e.optional(e.bytes('-', '-')), e.repeat(e.bytes('0', '9')));
  std::vector<Expr> options;
  int divisor = static_cast<int>(scaled);
  for (int shown = places; shown >= 0; --shown, divisor /= std::gcd(divisor, 10)) {
    const Expr fraction = e.sequence(e.bytes('.', '.'), e.repeat(e.bytes('0', '9'), shown, shown));
    const Expr padding = shown == 0 ? e.optional(e.literal(".0")) : e.optional(e.literal("0"));
    options.push_back(e.sequence(
        e.all_of({shown == 0 ? whole : e.sequence(whole, fraction), e.multiple_of(divisor)}), padding));
  }
  return e.any_of(options);
}

}  // namespace

std::string decimal(const Json& number) {
  if (!number.is_number_float()) return number.dump();
  std::array<char, 400> text{};                     // holds any double
  const double value = number.get<double>() + 0.0;  // + 0.0 turns -0 into 0
  return {text.data(), std::to_chars(text.begin(), text.end(), value, std::chars_format::fixed).ptr};
}

Expr numbers(const Term& term, Alphabet& alphabet, Gaps& gaps) {
  Expressions& e = alphabet.expressions();
  const bool has_fractions = (term.allowed_types() & kFraction) != 0;
  const std::vector<Bound> bounds = bounds_of(term);
  const std::vector<const Json*> steps = term.all("multipleOf");
  if (has_fractions && bounds.empty() && steps.empty())
    return compile_regex(R"(-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?)", alphabet);

  // Negative zero is excluded, since the comparisons do not handle it.
  std::vector<Expr> constraints{compile_regex(
      has_fractions ? R"(0(\.\d+)?|-0\.0*[1-9]\d*|-?[1-9]\d*(\.\d+)?)" : R"(0|-?[1-9]\d*)", alphabet)};
  for (const Bound& bound : bounds) constraints.push_back(within(e, bound, has_fractions));
  for (const Json* step : steps) constraints.push_back(multiples(e, *step, gaps));
  if (!steps.empty()) constraints.push_back(e.repeat(alphabet.any(), 0, kExactDigits));
  return e.any_of(
      {e.all_of(constraints), has_fractions && steps.empty() ? scientific(bounds, alphabet) : kNothing});
}

}  // namespace forerun::json_schema
