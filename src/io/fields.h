#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "io/files.h"

namespace forerun {

// Typed access to a JSON object, with errors that name the field. A field that is null counts as absent.
class Fields {
 public:
  // `prefix` goes before a field's name in errors.
  Fields(const Json& object, std::string prefix) : object_(&object), prefix_(std::move(prefix)) {}

  const Json* find(const std::string& key) const;
  bool is_null(const std::string& key) const;  // present, and null

  std::optional<bool> flag(const std::string& key) const;
  std::optional<int> integer(const std::string& key) const;
  std::optional<double> number(const std::string& key) const;
  std::optional<std::string> text(const std::string& key) const;
  std::optional<Fields> object(const std::string& key) const;

  std::vector<Fields> objects(const std::string& key) const;  // of a list, which may be absent
  std::string required_text(const std::string& key) const;

  const Json& json() const { return *object_; }

  // These must be above zero, and present unless there is a default.
  int count(const std::string& key, std::optional<int> otherwise = {}) const;
  double positive(const std::string& key, std::optional<double> otherwise = {}) const;

  // "<field> is <value>, but must be <wanted>"
  [[noreturn]] void refuse(const std::string& key, const std::string& wanted) const;

 private:
  const Json* object_;
  std::string prefix_;
};

// A whole number that fits an int; 8.0 is one too.
std::optional<int> as_integer(const Json& value);

// A value as errors quote it, cut if it is long.
std::string quote(const Json& value);

}  // namespace forerun
