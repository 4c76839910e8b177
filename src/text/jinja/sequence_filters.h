#pragma once

#include "text/jinja/arguments.h"

#include <map>

namespace forerun::jinja {

using Filters = std::map<std::string_view, Value (*)(const Value& input, const Arguments& arguments)>;

// The filters that iterate over their input, such as map and join.
extern const Filters kSequenceFilters;

}  // namespace forerun::jinja
