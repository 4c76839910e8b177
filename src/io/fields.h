#pragma once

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

  std::vector<Fields> objects(const std::string& key) const;  // the entries of a list; empty if it is absent
  std::vector<std::string> texts(const std::string& key) const;  // likewise
  std::string required_text(const std::string& key) const;

  const Json& json() const { return *object_; }

  // These two require a value above zero. The field may be absent only if there is a default.
  int count(const std::string& key, std::optional<int> otherwise = {}) const;
  double positive(const std::string& key, std::optional<double> otherwise = {}) const;

  // Throws "<field> is <value>, but must be <wanted>".
  [[noreturn]] void refuse(const std::string& key, const std::string& wanted) const;

 private:
  const Json* object_;
  std::string prefix_;
};

// Empty unless `owner` is an object with a string under `key`.
std::string_view string_at(const Json& owner, const char* key);

// The value if it is a whole number that fits an int. 8.0 counts as one.
std::optional<int> as_integer(const Json& value);

// Formats a value for an error message, truncated if it is long.
std::string quote(const Json& value);

}  // namespace forerun
