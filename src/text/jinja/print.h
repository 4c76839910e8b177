#pragma once

#include <optional>

#include "text/jinja/value.h"

namespace forerun::jinja {

// Python's str() and repr(). They throw for values that Python prints with an address, such as a macro.
std::string str(const Value& value);
std::string repr(const Value& value);

// The text with HTML's five special characters escaped, unless it is markup already.
std::string escape_html(const Value& value);

// The arguments of Python's json.dumps().
struct JsonStyle {
  bool ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string comma = ", ";
  std::string colon = ": ";
};

std::string dump_json(const Value& value, const JsonStyle& style);

}  // namespace forerun::jinja
