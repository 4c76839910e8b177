#pragma once

#include "text/jinja/arguments.h"

namespace forerun::jinja {

// Python's `pattern % values`, with %s, %r, %d, %i, %x, %f, %e and %g.
std::string format_percent(std::string_view pattern, const Value& values);

// Python's str.format(), with the fields {}, {0} and {name}.
std::string format_braces(std::string_view pattern, const Arguments& arguments);

}  // namespace forerun::jinja
