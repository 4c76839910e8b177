#include "text/bpe/spec.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "text/bpe/characters.h"

namespace forerun::bpe {
namespace {

// Pre-tokenizing recurses once per step. Real files have fewer than ten.
constexpr size_t kMaxSteps = 64;

}  // namespace

Spec Spec::operator[](std::string_view key) const {
  static const nlohmann::json absent;
  if (!value_->is_object()) refuse("an object belongs there");
  const auto found = value_->find(key);
  return {found == value_->end() ? absent : *found,
          path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key)};
}

Spec::operator bool() const { return !value_->is_null(); }

const std::string& Spec::text() const {
  if (!value_->is_string()) refuse("a string belongs there");
  return value_->get_ref<const std::string&>();
}

const std::string& Spec::character() const {
  if (!is_one_character(text())) refuse("one character belongs there");
  return text();
}

bool Spec::flag(bool if_null) const {
  if (value_->is_null()) return if_null;
  if (!value_->is_boolean()) refuse("true or false belongs there");
  return value_->get<bool>();
}

double Spec::number() const {
  if (!value_->is_number()) refuse("a number belongs there");
  return value_->get<double>();
}

int Spec::integer() const {
  if (!value_->is_number_unsigned() || number() > kMaxToken) {
    refuse(fmt::format("an integer from 0 to {} belongs there", kMaxToken));
  }
  return value_->get<int>();
}

std::vector<Spec> Spec::items() const {
  if (!value_->is_array() && !value_->is_null()) refuse("a list belongs there");
  std::vector<Spec> items;
  for (const nlohmann::json& item : *value_) {
    items.emplace_back(item, fmt::format("{}[{}]", path_, items.size()));
  }
  return items;
}

std::vector<Spec> Spec::steps(std::string_view members) const {
  if (!*this) return {};
  if ((*this)["type"].text() != "Sequence") return {*this};
  const Spec list = (*this)[members];
  if (!list) list.refuse("a list belongs there");
  std::vector<Spec> steps;
  for (const Spec& member : list.items()) {
    for (Spec& step : member.steps(members)) steps.push_back(std::move(step));
    if (steps.size() > kMaxSteps) fail("{} has more than {} steps", path_, kMaxSteps);
  }
  return steps;
}

void Spec::refuse(std::string_view reason) const {
  const std::string value = value_->is_null()     ? "missing"
                            : value_->is_object() ? "an object"
                            : value_->is_array()  ? "a list"
                                                  : value_->dump();
  fail("{} is {}; {}", path_.empty() ? "the content" : path_, value, reason);
}

}  // namespace forerun::bpe
