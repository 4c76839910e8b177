#pragma once

#include "text/jinja/value.h"

namespace forerun::jinja {

// `op` is one of + - * / // % ** ~. Overflowing 64-bit integers throws.
Value calculate(std::string_view op, const Value& a, const Value& b);

// `op` is one of == != < <= > >=, "in" and "not in".
bool compare(std::string_view op, const Value& a, const Value& b);

// A stable sort. `keys` has one key for each item.
List sort_by(const List& items, const List& keys, bool descending);

}  // namespace forerun::jinja
