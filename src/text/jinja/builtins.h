#pragma once

#include <map>

#include "text/jinja/arguments.h"

// Jinja's built-in filters and tests, and the methods of Python's str, list, tuple and dict.
namespace forerun::jinja {

// Evaluates `input | name(arguments)`.
Value apply_filter(std::string_view name, const Value& input, const Arguments& arguments);
// Evaluates `input is name(arguments)`.
bool apply_test(std::string_view name, const Value& input, const Arguments& arguments);

using Input = const Value&;
using Args = const Arguments&;
using Builtin = Value (*)(Input, Args);  // a filter, or a method with its receiver as the input
using Builtins = std::map<std::string_view, Builtin>;

// The filters that iterate over their input, such as map and join.
extern const Builtins kSequenceFilters;

bool has_method(const Value& self, std::string_view name);
// Whether the method mutates its object, like append or update. The sandbox of transformers forbids those.
bool changes_receiver(const Value& self, std::string_view name);
Value call_method(const Value& self, std::string_view name, const Arguments& arguments = {});

}  // namespace forerun::jinja
