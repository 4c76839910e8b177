#include "text/jinja/format.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/fail.h"
#include "text/jinja/budget.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace forerun::jinja {
namespace {

std::string_view take_span(std::string_view& text, std::string_view allowed) {
  const std::string_view span = text.substr(0, text.find_first_not_of(allowed));
  text.remove_prefix(span.size());
  return span;
}

size_t take_number(std::string_view& text) {
  const size_t number = std::strtoull(std::string(take_span(text, "0123456789")).c_str(), nullptr, 10);
  check_size(number);
  spend(number * kItemWork);  // this many digits may be computed and then dropped
  return number;
}

std::string convert(char type, const Value& value, std::optional<size_t> precision) {
  if (type == 's' || type == 'r') {
    return encode(decode(type == 's' ? str(value) : repr(value)).substr(0, precision.value_or(SIZE_MAX)));
  }
  if ((type == 'd' || type == 'i') && !precision) {
    return value.is(Kind::kFloat) ? fmt::format("{:.0f}", std::trunc(value.real()) + 0.0)
                                  : std::to_string(value.integer());
  }
  if (type == 'x' && !precision) return fmt::format("{:x}", value.integer());
  if (type == 'f') return fmt::format("{:.{}f}", value.real(), precision.value_or(6));
  if (type == 'e') return fmt::format("{:.{}e}", value.real(), precision.value_or(6));
  if (type == 'g') return fmt::format("{:.{}g}", value.real(), precision.value_or(6));
  fail("a % conversion is not supported; use s, r, d, i, x, f, e or g");
}

// Formats one % conversion. `rest` starts after the percent sign, and is advanced past the conversion.
std::string format_field(std::string_view& rest, const Value& value) {
  const std::string_view flags = take_span(rest, "-0");
  const int64_t width = take_number(rest);
  std::optional<size_t> precision;
  if (!take_span(rest, ".").empty()) precision = take_number(rest);
  if (rest.empty()) fail("the format ends inside a % conversion");
  const char type = rest[0];
  rest.remove_prefix(1);
  std::string text = convert(type, value, precision);
  const size_t padding = std::max<int64_t>(0, width - count_code_points(text));
  if (flags.find('-') != std::string_view::npos) return text.append(padding, ' ');
  if (flags.empty() || type == 's' || type == 'r') return text.insert(0, padding, ' ');
  return text.insert(text.starts_with('-') ? 1 : 0, padding, '0');
}

}  // namespace

std::string format_percent(std::string_view pattern, const Value& values) {
  spend(pattern.size() * kItemWork);
  const List items = values.is(Kind::kTuple) ? values.items() : List(1, values);
  std::string out;
  size_t used = 0;
  for (size_t at = 0; (at = pattern.find('%')) != std::string_view::npos; check_size(out.size())) {
    out += pattern.substr(0, at);
    pattern.remove_prefix(at + 1);
    if (pattern.starts_with('%')) {
      out += '%';
      pattern.remove_prefix(1);
    } else if (const size_t end = pattern.find(')');
               pattern.starts_with('(') && end != std::string_view::npos) {
      const std::string key(pattern.substr(1, end - 1));
      const Value* value = find(values.entries(), key);
      if (!value) fail("the format has no value for '{}'", key);
      pattern.remove_prefix(end + 1);
      out += format_field(pattern, *value);
    } else {
      if (used == items.size()) fail("the format needs more than {} values", used);
      out += format_field(pattern, items[used++]);
    }
  }
  // Python treats any subscriptable value as a mapping, and does not complain if a mapping goes unused.
  const bool is_mapping = values.is(Kind::kDict) || values.is(Kind::kList) || values.is(Kind::kUndefined);
  if (used < items.size() && !is_mapping) fail("the format uses {} of {} values", used, items.size());
  return out.append(pattern);
}

std::string format_braces(std::string_view pattern, const Arguments& arguments) {
  spend(pattern.size() * kItemWork);
  std::string out;
  size_t used = 0;
  for (size_t at = 0; (at = pattern.find_first_of("{}")) != std::string_view::npos; check_size(out.size())) {
    out += pattern.substr(0, at);
    pattern.remove_prefix(at);
    if (pattern.starts_with("{{") || pattern.starts_with("}}")) {
      out += pattern[0];
      pattern.remove_prefix(2);
      continue;
    }
    const size_t end = pattern.find('}');
    if (end == 0 || end == std::string_view::npos) fail("the format has an unmatched brace");
    std::string_view field = pattern.substr(1, end - 1);
    pattern.remove_prefix(end + 1);
    if (field.find_first_not_of("0123456789") == std::string_view::npos) {
      out += str(arguments.at(field.empty() ? used++ : take_number(field)));
    } else if (const Value* value = find(arguments.named, std::string(field))) {
      out += str(*value);
    } else {
      fail("the format field '{}' has no value or is not supported", field);
    }
  }
  return out.append(pattern);
}

}  // namespace forerun::jinja
