#include "text/jinja/builtins.h"

#include "base/fail.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace forerun::jinja {
namespace {

constexpr std::pair<std::string_view, Kind> kKinds[] = {
    {"undefined", Kind::kUndefined}, {"none", Kind::kNone},     {"boolean", Kind::kBool},
    {"float", Kind::kFloat},         {"string", Kind::kString}, {"mapping", Kind::kDict},
};

// Tests that compare. The operator itself, such as "==", is a valid test name too.
constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
    {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"},  {"lessthan", "<"},
    {"le", "<="}, {"gt", ">"},       {"greaterthan", ">"}, {"ge", ">="}, {"in", "in"},
};

bool has_remainder(const Value& number, const Value& divisor, int64_t rest) {
  return equal(calculate("%", number, divisor), rest);
}

}  // namespace

bool apply_test(std::string_view name, const Value& input, const Arguments& arguments) {
  if (name == "defined") return !input.is(Kind::kUndefined);
  for (const auto& [test, kind] : kKinds) {
    if (name == test) return input.is(kind);
  }
  for (const auto& [test, op] : kComparisons) {
    if (name == test || name == op) return compare(op, input, arguments.at(0));
  }
  if (name == "true" || name == "false") return input.is(Kind::kBool) && input.is_true() == (name == "true");
  if (name == "integer") return input.is(Kind::kInt) || input.is(Kind::kHugeInt);
  if (name == "number") return input.is_number() || input.is(Kind::kHugeInt);
  if (name == "iterable") return input.is_iterable();
  // A sequence is anything with a length and subscripts, which includes dicts and undefined.
  if (name == "sequence") return input.is_iterable() && !input.is(Kind::kView) && !input.is(Kind::kGenerator);
  if (name == "callable") {
    return input.is(Kind::kObject) ? input.object().is_callable()
                                   : input.is(Kind::kMethod) || input.is(Kind::kUndefined);
  }
  if (name == "odd" || name == "even") return has_remainder(input, int64_t{2}, name == "odd");
  if (name == "divisibleby") return has_remainder(input, arguments.at(0), 0);
  if (name == "lower" || name == "upper")
    return has_case(str(input), name == "lower" ? Case::kLower : Case::kUpper);
  if (name == "escaped") return input.is_markup();
  if (name == "sameas") {
    const Value& other = arguments.at(0);
    if (input.kind() != other.kind()) return false;
    if (input.is(Kind::kDict)) return &input.entries() == &other.entries();
    return input.is_array() ? &input.items() == &other.items() : equal(input, other);
  }
  fail("the test '{}' is not supported", name);
}

}  // namespace forerun::jinja
