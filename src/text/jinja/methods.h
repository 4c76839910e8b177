#pragma once

#include "text/jinja/arguments.h"

// The methods of Python's str, list, tuple and dict.
namespace forerun::jinja {

bool has_method(const Value& self, std::string_view name);

// Whether the method mutates its object, like append or update. The sandbox of transformers forbids those.
bool changes_receiver(const Value& self, std::string_view name);

Value call_method(const Value& self, std::string_view name, const Arguments& arguments = {});

}  // namespace forerun::jinja
