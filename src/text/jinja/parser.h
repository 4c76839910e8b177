#pragma once

#include "text/jinja/syntax.h"

namespace forerun::jinja {

// Parses a Jinja template. Errors name the line.
Block parse(std::string_view source);

}  // namespace forerun::jinja
