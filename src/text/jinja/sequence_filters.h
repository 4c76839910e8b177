#pragma once

#include "text/jinja/arguments.h"

namespace forerun::jinja {

using Filter = Value (*)(const Value& input, const Arguments& arguments);

struct NamedFilter {
  std::string_view name;
  Filter apply;
};

// Looks up a filter that iterates over its input, such as map or join. Null if `name` is not one.
Filter find_sequence_filter(std::string_view name);

}  // namespace forerun::jinja
