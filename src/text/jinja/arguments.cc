#include "text/jinja/arguments.h"

#include <algorithm>

#include "base/fail.h"

namespace forerun::jinja {

List Arguments::bind(std::initializer_list<Parameter> parameters) const {
  std::vector<std::string_view> names;
  for (const Parameter& parameter : parameters) names.push_back(parameter.name);
  const std::vector<const Value*> given = match(names);
  List values;
  for (const Parameter& parameter : parameters) {
    const Value* value = given[values.size()];
    if (!value && parameter.fallback) value = &*parameter.fallback;
    if (!value) fail("the argument '{}' is missing", parameter.name);
    values.push_back(*value);
  }
  return values;
}

std::vector<const Value*> Arguments::match(const std::vector<std::string_view>& names) const {
  if (positional.size() > names.size()) {
    fail("{} arguments were given where at most {} belong", positional.size(), names.size());
  }
  std::vector<const Value*> given(names.size());
  for (size_t i = 0; i < positional.size(); ++i) given[i] = &positional[i];
  for (const auto& [name, value] : named) {
    const size_t i = std::find(names.begin(), names.end(), name.text()) - names.begin();
    if (i == names.size() || given[i]) fail("the argument '{}' is unknown or given twice", name.text());
    given[i] = &value;
  }
  return given;
}

Arguments Arguments::after(size_t count) const {
  return {List(positional.begin() + std::min(count, positional.size()), positional.end()), named};
}

const Value& Arguments::at(size_t index) const {
  if (index >= positional.size()) fail("argument {} is missing", index + 1);
  return positional[index];
}

Value make_callable(const char* type_name, Callable body) {
  struct Function : Object {
    Function(const char* type, Callable body) : type(type), body(std::move(body)) {}
    const char* type_name() const override { return type; }
    bool is_callable() const override { return true; }
    Value call(const Arguments& arguments) override { return body(arguments); }

    const char* type;
    Callable body;
  };
  return {std::make_shared<Function>(type_name, std::move(body))};
}

}  // namespace forerun::jinja
