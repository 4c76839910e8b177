#include "text/jinja/builtins.h"

#include <charconv>
#include <cmath>

#include "base/fail.h"
#include "text/jinja/format.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace forerun::jinja {
namespace {

// `width` is the indent itself, or a number of spaces.
std::string indentation(const Value& width) {
  return width.is(Kind::kString) ? width.text() : calculate("*", " ", width).text();
}

// tojson as transformers defines it: unlike Jinja's, it escapes nothing for HTML.
Value to_json(Input input, Args args) {
  const List a = args.bind(
      {{"ensure_ascii", false}, {"indent", Value()}, {"separators", Value()}, {"sort_keys", false}});
  JsonStyle style{.ascii = a[0].is_true(), .sort_keys = a[3].is_true()};
  if (!a[1].is(Kind::kNone)) {
    style.indent = indentation(a[1]);
    style.comma.pop_back();  // no space before a line break
  }
  if (!a[2].is(Kind::kNone)) {
    const List separators = a[2].iterate();
    if (separators.size() != 2) fail("tojson needs 2 separators, found {}", separators.size());
    style.comma = separators[0].text();
    style.colon = separators[1].text();
  }
  return dump_json(input, style);
}

Value with_default(Input input, Args args) {
  const List a = args.bind({{"default_value", ""}, {"boolean", false}});
  return input.is(Kind::kUndefined) || (a[1].is_true() && !input.is_true()) ? a[0] : input;
}

Value indent(Input input, Args args) {
  const List a = args.bind({{"width", int64_t{4}}, {"first", false}, {"blank", false}});
  const std::string margin = indentation(a[0]);
  const std::vector<std::string> lines = split_lines(input.text() + "\n", false);
  std::string out = (a[1].is_true() ? margin : "") + lines[0];
  for (size_t i = 1; i < lines.size(); ++i) {
    out += '\n';
    if (a[2].is_true() || !lines[i].empty()) out.append(margin).append(lines[i]);
    check_size(out.size());
  }
  return out;
}

// Unlike str.title(), this begins a word only after white space, a hyphen or an opening bracket.
Value title(Input input, Args) {
  const auto divides = [](char32_t point) {
    return is_space(point) || std::u32string_view(U"-({[<").find(point) != std::u32string_view::npos;
  };
  const std::u32string points = decode(str(input));
  std::string out;
  for (size_t start = 0, end = 1; start < points.size(); start = end++) {
    while (end < points.size() && !divides(points[start]) && !divides(points[end])) ++end;
    out += change_case(encode(points.substr(start, 1)), Case::kUpper);
    out += change_case(encode(points.substr(start + 1, end - start - 1)), Case::kLower);
  }
  return out;
}

Value replace(Input input, Args args) {
  const List a = args.bind({{"old"}, {"new"}, {"count", Value()}});
  return call_method(str(input), "replace",
                     {{str(a[0]), str(a[1]), a[2].is(Kind::kNone) ? int64_t{-1} : a[2]}});
}

Value format(Input input, Args args) {
  return format_percent(str(input),
                        args.named.empty() ? Value(args.positional, Kind::kTuple) : Value(args.named));
}

template <class Number, class... Base>
std::optional<Number> read_number(Input input, Base... base) {
  if (!input.is(Kind::kString)) return std::nullopt;
  std::string_view text = strip(input.text(), Side::kBoth);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base...);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

std::optional<double> to_real(Input input) {
  input.require_defined();
  return input.is_number() ? input.real() : read_number<double>(input);
}

Value to_float(Input input, Args args) {
  const std::optional<double> real = to_real(input);
  return real ? *real : args.bind({{"default", 0.0}})[0];
}

Value to_int(Input input, Args args) {
  const List a = args.bind({{"default", int64_t{0}}, {"base", int64_t{10}}});
  if (input.is_integral()) return input.integer();
  if (input.is(Kind::kHugeInt)) return input;
  const int64_t base = a[1].integer();
  if (base < 2 || base > 36) fail("the base is {}; it must be from 2 to 36", base);
  if (const auto integer = read_number<int64_t>(input, static_cast<int>(base))) return *integer;
  const std::optional<double> real = to_real(input);
  if (!real || !std::isfinite(*real)) return a[0];
  if (std::abs(*real) >= 0x1p63) fail("{} does not fit in 64 bits", *real);
  return static_cast<int64_t>(*real);
}

Value round(Input input, Args args) {
  const List a = args.bind({{"precision", int64_t{0}}, {"method", "common"}});
  const int64_t digits = a[0].integer();
  if (digits < 0 || digits > 300) fail("round's precision is {}; it must be from 0 to 300", digits);
  const std::string& method = a[1].text();
  if (method == "common") {
    // Printing rounds the exact binary value, ties to even, as Python's round() does.
    return input.is_integral() ? Value(input.integer())
                               : to_float(fmt::format("{:.{}f}", input.real(), digits), {});
  }
  if (method != "ceil" && method != "floor")
    fail("round's method is '{}'; use common, ceil or floor", method);
  const double scale = std::pow(10.0, digits);
  return (method == "ceil" ? std::ceil(input.real() * scale) : std::floor(input.real() * scale)) / scale +
         0.0;
}

Value absolute(Input input, Args) {
  if (input.is(Kind::kFloat)) return std::abs(input.real());
  return calculate(input.integer() < 0 ? "-" : "+", int64_t{0}, input);
}

Value length(Input input, Args) { return input.length(); }
Value escape(Input input, Args) { return Value::markup(escape_html(input)); }

const Builtins kFilters = {
    {"tojson", to_json},
    {"trim", [](Input input, Args args) { return call_method(str(input), "strip", args); }},
    {"length", length},
    {"count", length},
    {"string", [](Input input, Args) { return input.is(Kind::kString) ? input : Value(str(input)); }},
    {"default", with_default},
    {"d", with_default},
    {"lower", [](Input input, Args args) { return call_method(str(input), "lower", args); }},
    {"upper", [](Input input, Args args) { return call_method(str(input), "upper", args); }},
    {"capitalize", [](Input input, Args args) { return call_method(str(input), "capitalize", args); }},
    {"title", title},
    {"indent", indent},
    {"replace", replace},
    {"format", format},
    {"safe", [](Input input, Args) { return Value::markup(str(input)); }},
    {"escape", escape},
    {"e", escape},
    {"int", to_int},
    {"float", to_float},
    {"round", round},
    {"abs", absolute},
};

}  // namespace

Value apply_filter(std::string_view name, const Value& input, const Arguments& arguments) {
  for (const Builtins* filters : {&kFilters, &kSequenceFilters}) {
    if (const auto found = filters->find(name); found != filters->end())
      return found->second(input, arguments);
  }
  fail("the filter '{}' is not supported", name);
}

}  // namespace forerun::jinja
