#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"

namespace forerun {

// What a request asks of its answer, in whichever form. A format is a part of a structural tag.
struct Demands {
  struct Call {
    std::string name;
    Json arguments;
  };

  std::vector<Call> calls;  // that may be made
  Json content;             // null for any text
  bool must_call = false;
  bool is_single = false;  // at most one call
};

inline Json literal(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
inline Json pattern(std::string_view text) { return {{"type", "regex"}, {"pattern", text}}; }
inline Json maybe(const Json& format) { return {{"type", "optional"}, {"content", format}}; }
inline Json in_turn(const std::vector<Json>& formats) {
  return {{"type", "sequence"}, {"elements", formats}};
}
inline Json one_of(const std::vector<Json>& formats) { return {{"type", "or"}, {"elements", formats}}; }
inline Json text_without(const std::set<std::string_view>& marks) {
  return {{"type", "any_text"}, {"excludes", marks}};
}

}  // namespace forerun
