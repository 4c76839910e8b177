#include "io/fields.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/request_json.h"

namespace forerun {
namespace {

constexpr int kLongestQuote = 60;

// Copies only as much of `value` as quote() can show, since the whole may be megabytes.
Json start_of(const Json& value, int& values_left) {
  --values_left;
  if (value.is_string()) return value.get_ref<const std::string&>().substr(0, kLongestQuote + 4);
  if (value.is_binary()) {
    std::vector<std::int32_t> ids = unpacked_ids(value.get_binary());
    ids.resize(std::min<std::size_t>(ids.size(), kLongestQuote));
    return ids;
  }
  if (!value.is_structured()) return value;
  Json start(value.type());
  for (auto item = value.begin(); item != value.end() && values_left > 0; ++item)
    (value.is_array() ? start.emplace_back() : start[item.key().substr(0, kLongestQuote + 4)]) =
        start_of(*item, values_left);
  return start;
}

}  // namespace

std::string_view string_at(const Json& owner, const char* key) {
  const auto found = owner.find(key);
  if (found == owner.end() || !found->is_string()) return "";
  return found->get_ref<const std::string&>();
}

std::optional<int> as_integer(const Json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::floor(number) || std::abs(number) > std::numeric_limits<int>::max()) return std::nullopt;
  return static_cast<int>(number);
}

std::string quote(const Json& value) {
  int values_left = kLongestQuote;
  const std::string text = start_of(value, values_left).dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kLongestQuote ? text : text.substr(0, kLongestQuote) + "...";
}

const Json* Fields::find(const std::string& key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Fields::is_null(const std::string& key) const { return object_->contains(key) && find(key) == nullptr; }

void Fields::refuse(const std::string& key, const std::string& wanted) const {
  const Json* value = find(key);
  fail("{}{} is {}, but must be {}", prefix_, key, value == nullptr ? "missing" : quote(*value), wanted);
}

std::optional<bool> Fields::flag(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) refuse(key, "true or false");
  return value->get<bool>();
}

std::optional<int> Fields::integer(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!as_integer(*value)) refuse(key, "a whole number below 2^31");
  return as_integer(*value);
}

std::optional<double> Fields::number(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number()) refuse(key, "a number");
  return value->get<double>();
}

std::optional<std::string> Fields::text(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) refuse(key, "a string");
  return value->get<std::string>();
}

std::optional<Fields> Fields::object(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_object()) refuse(key, "an object");
  return Fields(*value, prefix_ + key + ".");
}

std::vector<Fields> Fields::objects(const std::string& key) const {
  const Json* list = find(key);
  if (list == nullptr) return {};
  std::vector<Fields> objects;
  if (!list->is_array()) refuse(key, "a list of objects");
  for (const Json& entry : *list) {
    if (!entry.is_object()) refuse(key, "a list of objects");
    objects.emplace_back(entry, fmt::format("{}{}[{}].", prefix_, key, objects.size()));
  }
  return objects;
}

std::vector<std::string> Fields::texts(const std::string& key) const {
  const Json* list = find(key);
  if (list == nullptr) return {};
  if (!list->is_array() || !std::all_of(list->begin(), list->end(), std::mem_fn(&Json::is_string)))
    refuse(key, "a list of strings");
  return list->get<std::vector<std::string>>();
}

std::string Fields::required_text(const std::string& key) const {
  std::optional<std::string> value = text(key);
  if (!value) refuse(key, "a string");
  return *std::move(value);
}

int Fields::count(const std::string& key, std::optional<int> otherwise) const {
  const int value = integer(key).value_or(otherwise.value_or(0));
  if (value <= 0) refuse(key, "a whole number above 0");
  return value;
}

double Fields::positive(const std::string& key, std::optional<double> otherwise) const {
  const double value = number(key).value_or(otherwise.value_or(0));
  if (value <= 0) refuse(key, "a number above 0");
  return value;
}

}  // namespace forerun
