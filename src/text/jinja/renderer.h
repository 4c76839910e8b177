#pragma once

#include "text/jinja/syntax.h"

namespace forerun::jinja {

// Renders a parsed template. It only reads `program`, so threads may share that. Errors name the line.
std::string render(const Block& program, const Dict& variables);

}  // namespace forerun::jinja
