#pragma once

#include "text/jinja/arguments.h"

namespace forerun::jinja {

// Evaluates the Jinja test `input is name(arguments)`.
bool apply_test(std::string_view name, const Value& input, const Arguments& arguments);

}  // namespace forerun::jinja
