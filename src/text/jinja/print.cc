#include "text/jinja/print.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "text/jinja/budget.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace forerun::jinja {
namespace {

// fmt and Python agree on the shortest digits and on where exponents begin.
std::string print_float(double value) {
  if (std::isnan(value)) return "nan";
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string quote_python(const std::string& text) {
  const bool has_single = text.find('\'') != std::string::npos;
  const char quote = has_single && text.find('"') == std::string::npos ? '"' : '\'';
  std::string out(1, quote);
  for (const char32_t point : decode(text)) {
    if (const size_t i = std::u32string_view(U"\\\n\r\t").find(point); i != std::u32string_view::npos) {
      out += {'\\', "\\nrt"[i]};
    } else if (point == static_cast<char32_t>(quote)) {
      out += {'\\', quote};
    } else if (is_printable(point)) {
      append_utf8(out, point);
    } else {
      const int size = (point > 0xFF) + (point > 0xFFFF);
      out += fmt::format("\\{}{:0{}x}", "xuU"[size], static_cast<uint32_t>(point), 2 << size);
    }
  }
  return out + quote;
}

// The JSON library escapes the same characters as Python, in the same way.
std::string quote_json(const std::string& text, bool ascii) {
  spend(text.size() * kItemWork);
  if (!is_valid_utf8(text)) fail("a string is not valid UTF-8");
  return nlohmann::json(text).dump(-1, ' ', ascii);
}

std::string json_scalar(const Value& value, bool ascii) {
  if (value.is(Kind::kString)) return quote_json(value.text(), ascii);
  if (value.is(Kind::kNone)) return "null";
  if (value.is(Kind::kBool)) return value.is_true() ? "true" : "false";
  if (value.is(Kind::kHugeInt)) return value.text();
  if (!value.is_number()) value.refuse("a value that JSON can hold");
  if (std::isnan(value.real())) return "NaN";
  if (std::isinf(value.real())) return value.real() < 0 ? "-Infinity" : "Infinity";
  return repr(value);
}

void write_json(const Value& value, const JsonStyle& style, int depth, std::string& out) {
  spend(kStepWork);
  const bool is_dict = value.is(Kind::kDict);
  if (!is_dict && !value.is_array()) {
    out += json_scalar(value, style.ascii);
    return;
  }
  const auto break_line = [&](int level) {
    if (!style.indent) return;
    check_size(style.indent->size(), level);
    out += '\n';
    for (int i = 0; i < level; ++i) out += *style.indent;
  };
  List items = value.iterate();
  if (is_dict && style.sort_keys) items = sort_by(items, items, false);
  out += is_dict ? '{' : '[';
  for (const Value& item : items) {
    if (&item != items.data()) out += style.comma;
    break_line(depth + 1);
    if (is_dict) {
      out += quote_json(item.is(Kind::kString) ? item.text() : json_scalar(item, false), style.ascii);
      out += style.colon;
    }
    const Value* member = is_dict ? find(value.entries(), item) : &item;
    if (!member) fail("NaN cannot be a key");
    write_json(*member, style, depth + 1, out);
    check_size(out.size());
  }
  if (!items.empty()) break_line(depth);
  out += is_dict ? '}' : ']';
}

}  // namespace

std::string str(const Value& value) {
  if (value.is(Kind::kUndefined)) return "";
  return value.is(Kind::kString) ? value.text() : repr(value);
}

std::string repr(const Value& value) {
  spend(kStepWork + value.full_size());
  std::string inner;
  switch (value.kind()) {
    case Kind::kUndefined:
      return "Undefined";
    case Kind::kNone:
      return "None";
    case Kind::kBool:
      return value.is_true() ? "True" : "False";
    case Kind::kInt:
      return std::to_string(value.integer());
    case Kind::kFloat:
      return print_float(value.real());
    case Kind::kHugeInt:
      return value.text();
    case Kind::kString:
      return value.is_markup() ? "Markup(" + quote_python(value.text()) + ")" : quote_python(value.text());
    case Kind::kList:
    case Kind::kTuple:
      for (const Value& item : value.items()) inner += (inner.empty() ? "" : ", ") + repr(item);
      if (value.is(Kind::kList)) return "[" + inner + "]";
      return "(" + inner + (value.length() == 1 ? ",)" : ")");
    case Kind::kDict:
      for (const auto& [key, item] : value.entries()) {
        inner += (inner.empty() ? "" : ", ") + repr(key) + ": " + repr(item);
      }
      return "{" + inner + "}";
    default:
      fail("cannot print a {}", value.type_name());
  }
}

std::string escape_html(const Value& value) {
  if (value.is_markup()) return value.text();
  static constexpr const char* kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string out;
  const std::string text = str(value);
  spend(text.size() * kItemWork);
  for (const char& byte : text) {
    const size_t i = std::string_view("&<>'\"").find(byte);
    out += i == std::string_view::npos ? std::string_view(&byte, 1) : kEntities[i];
  }
  return out;
}

std::string dump_json(const Value& value, const JsonStyle& style) {
  std::string out;
  write_json(value, style, 0, out);
  return out;
}

}  // namespace forerun::jinja
