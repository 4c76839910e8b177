#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "text/bpe/spec.h"

namespace forerun::bpe {

// A literal, a regex or a character class to search for in valid UTF-8. Thread-safe.
class Pattern {
 public:
  struct Match {
    size_t begin, end;
  };
  using Visitor = std::function<void(std::string_view part, bool is_match)>;

  static Pattern literal(std::string text);
  static Pattern regex(std::string_view oniguruma_expression);
  static Pattern character_class(bool (*contains)(char32_t));
  static Pattern from(const Spec& spec);  // {"String": ...} or {"Regex": ...}

  // Visits the matches and the gaps between them, in order. A match may be empty; a gap is not.
  void partition(std::string_view text, const Visitor& visit) const;

  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  using Search = std::function<std::optional<Match>(std::string_view text, size_t from)>;

  explicit Pattern(Search search) : search_(std::move(search)) {}

  Search search_;
};

}  // namespace forerun::bpe
