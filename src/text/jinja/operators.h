#pragma once

#include "text/jinja/value.h"

namespace forerun::jinja {

// `op` is one of + - * / // % ** ~. Integers that leave 64 bits are refused.
Value calculate(std::string_view op, const Value& a, const Value& b);

// `op` is one of == != < <= > >=, "in" and "not in".
bool compare(std::string_view op, const Value& a, const Value& b);

// Stable. `keys` has one key for each item.
List sort_by(const List& items, const List& keys, bool descending);

}  // namespace forerun::jinja
