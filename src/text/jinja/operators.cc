#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>

#include "base/fail.h"
#include "text/jinja/budget.h"
#include "text/jinja/format.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace forerun::jinja {
namespace {

[[noreturn]] void refuse_operands(std::string_view op, const Value& a, const Value& b) {
  a.require_defined();
  b.require_defined();
  fail("cannot apply '{}' to {} and {}", op, a.type_name(), b.type_name());
}

// Quotients round down, so a remainder has the sign of the divisor.
int64_t calculate_integers(std::string_view op, int64_t a, int64_t b) {
  int64_t result = 1;
  bool overflow = false;
  if (op == "+") {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (op == "-") {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (op == "*") {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (op == "**") {
    // Past 64 factors only 0, 1 and -1 still fit, and for them only the exponent's parity matters.
    for (b = std::min(b, 64 + b % 2); b > 0; --b) overflow |= __builtin_mul_overflow(result, a, &result);
  } else if (b == -1) {
    result = op == "%" ? 0 : calculate_integers("-", 0, a);
  } else {
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    result = op == "%" ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
  }
  if (overflow) fail("the result of '{}' does not fit in 64 bits", op);
  return result;
}

double calculate_floats(std::string_view op, double a, double b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "/") return a / b;
  if (op == "**") {
    const double power = std::pow(a, b);
    if (!std::isfinite(power)) fail("{} ** {} is not a finite real number", a, b);
    return power;
  }
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return op == "%" ? std::copysign(rest, b) : std::copysign(std::round((a - rest) / b), a / b);
}

Value repeat(const Value& unit, int64_t count) {
  if (count < 0 || !unit.is_true()) count = 0;
  check_size(unit.own_size(), count);
  if (unit.is(Kind::kString)) {
    const size_t size = unit.text().size() * count;
    std::string text = unit.text().substr(0, size);
    while (text.size() < size) text.append(text, 0, size - text.size());
    return text;
  }
  List items;
  for (; count > 0; --count) items.insert(items.end(), unit.items().begin(), unit.items().end());
  return {std::move(items), unit.kind()};
}

bool less(const Value& a, const Value& b) {
  spend(kItemWork + std::min(a.own_size(), b.own_size()));
  if (a.is_integral() && b.is_integral()) return a.integer() < b.integer();
  if (a.is_number() && b.is_number()) return a.real() < b.real();
  // UTF-8 bytes sort as their code points do.
  if (a.is(Kind::kString) && b.is(Kind::kString)) return a.text() < b.text();
  if (!a.is_array() || a.kind() != b.kind()) refuse_operands("<", a, b);
  const auto [x, y] = std::ranges::mismatch(a.items(), b.items(), equal);
  return y != b.items().end() && (x == a.items().end() || less(*x, *y));
}

bool contains(const Value& whole, const Value& part) {
  if (whole.is(Kind::kString)) return find_text(whole.text(), part.text()) != std::string::npos;
  if (whole.is(Kind::kDict)) check_key(part);
  return std::ranges::any_of(whole.iterate(), [&](const Value& item) { return equal(item, part); });
}

}  // namespace

Value calculate(std::string_view op, const Value& a, const Value& b) {
  if (op == "~") return str(a) + str(b);
  if (a.is_number() && b.is_number()) {
    if (b.real() == 0 && (op == "/" || op == "//" || op == "%")) fail("division by zero");
    if (a.is_integral() && b.is_integral() && op != "/" && (op != "**" || b.integer() >= 0)) {
      return calculate_integers(op, a.integer(), b.integer());
    }
    return calculate_floats(op, a.real(), b.real());
  }
  if (op == "+" && a.is(Kind::kString) && b.is(Kind::kString)) {
    if (a.is_markup() || b.is_markup()) return Value::markup(escape_html(a) + escape_html(b));
    return a.text() + b.text();
  }
  if (op == "+" && a.is_array() && a.kind() == b.kind()) {
    List items = a.items();
    items.insert(items.end(), b.items().begin(), b.items().end());
    return {std::move(items), a.kind()};
  }
  if (op == "*" && (a.is(Kind::kString) || a.is_array())) return repeat(a, b.integer());
  if (op == "*" && (b.is(Kind::kString) || b.is_array())) return repeat(b, a.integer());
  if (op == "%" && a.is(Kind::kString)) return format_percent(a.text(), b);
  refuse_operands(op, a, b);
}

bool compare(std::string_view op, const Value& a, const Value& b) {
  if (op == "==" || op == "!=") return equal(a, b) == (op == "==");
  if (op == "in" || op == "not in") return contains(b, a) == (op == "in");
  return (op[0] == '<' ? less(a, b) : less(b, a)) || (op.size() == 2 && equal(a, b));
}

List sort_by(const List& items, const List& keys, bool descending) {
  std::list<size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  order.sort([&](size_t i, size_t j) { return less(keys[descending ? j : i], keys[descending ? i : j]); });
  List sorted;
  sorted.reserve(order.size());
  for (const size_t i : order) sorted.push_back(items[i]);
  return sorted;
}

}  // namespace forerun::jinja
