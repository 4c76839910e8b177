#pragma once

#include "text/jinja/syntax.h"

namespace forerun::jinja {

// Only reads `program`, so threads may share it. Errors name the line.
std::string render(const Block& program, const Dict& variables);

}  // namespace forerun::jinja
