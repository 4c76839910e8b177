#pragma once

#include "text/jinja/arguments.h"

namespace forerun::jinja {

using Filter = Value (*)(const Value& input, const Arguments& arguments);

struct NamedFilter {
  std::string_view name;
  Filter apply;
};

// The filters that go through the items of their input. Null if `name` is not one of them.
Filter find_sequence_filter(std::string_view name);

}  // namespace forerun::jinja
