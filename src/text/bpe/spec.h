#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "forerun/token.h"

namespace forerun::bpe {

// Tables are indexed by id, so this bounds what a damaged file can make us allocate.
constexpr Token kMaxToken = (1 << 24) - 1;

// The most bytes that a tokenizer's steps may expand a text to. Steps that each double it would otherwise
// exhaust memory. Real ones stay far below: NFKD expands at most 11 times, and a prefix is one character.
constexpr size_t max_grown_size(size_t bytes) { return 64 * bytes + 1024; }

// A view of one value in tokenizer.json. It knows its JSON path, so that every error can name it. An absent
// field reads as null.
class Spec {
 public:
  Spec(const nlohmann::json& value, std::string path) : value_(&value), path_(std::move(path)) {}

  Spec operator[](std::string_view key) const;
  explicit operator bool() const;  // false for null

  const std::string& text() const;
  const std::string& character() const;  // a string of exactly one code point
  bool flag(bool if_null) const;
  double number() const;
  int integer() const;              // 0 to kMaxToken
  std::vector<Spec> items() const;  // empty for null

  // Flattens a component into steps: a Sequence gives those under the key `members`, and null gives none.
  std::vector<Spec> steps(std::string_view members) const;

  // Fails with "<path> is <value>; <reason>".
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  const nlohmann::json* value_;
  std::string path_;
};

}  // namespace forerun::bpe
