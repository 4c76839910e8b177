#pragma once

#include <functional>
#include <initializer_list>
#include <optional>

#include "text/jinja/value.h"

namespace forerun::jinja {

struct Parameter {
  std::string_view name;
  std::optional<Value> fallback;  // the default value; nullopt if the argument is required
};

struct Arguments {
  List positional;
  Dict named;

  // One value for each parameter, matched as Python does.
  List bind(std::initializer_list<Parameter> parameters) const;
  // Like bind(), without defaults: null where no argument was given.
  std::vector<const Value*> match(const std::vector<std::string_view>& names) const;
  // A copy without the first `count` positional arguments.
  Arguments after(size_t count) const;
  const Value& at(size_t index) const;
};

using Callable = std::function<Value(const Arguments&)>;

// Wraps `body` as a value that a template can call. `type_name` names the value in errors.
Value make_callable(const char* type_name, Callable body);

}  // namespace forerun::jinja
