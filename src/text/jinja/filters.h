#pragma once

#include "text/jinja/arguments.h"

namespace forerun::jinja {

// Evaluates `input | name(arguments)`.
Value apply_filter(std::string_view name, const Value& input, const Arguments& arguments);

}  // namespace forerun::jinja
