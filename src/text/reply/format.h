#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/rules.h"

namespace forerun {

// What a request requires of its answer, independent of the model's Syntax.
struct ReplySpec {
  struct Call {
    std::string name;
    Json arguments;
    bool is_strict = false;
  };

  std::vector<Call> calls;  // the tool calls that are allowed
  Json content;             // the content's format, or null for any text
  bool must_call = false;
  bool is_single = false;  // at most one call
  char opener = 0;         // if not 0, the content's first byte; a preamble without that byte may come first
};

// A format is a small JSON grammar for the allowed answers. The builders in this group are also valid in
// XGrammar's structural tags, and a format without tool calls uses only these.
inline Json literal(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
inline Json pattern(std::string_view text) { return {{"type", "regex"}, {"pattern", text}}; }
inline Json gbnf(std::string_view text) { return {{"type", "grammar"}, {"grammar", text}}; }
inline Json maybe(const Json& format) { return {{"type", "optional"}, {"content", format}}; }
inline Json sequence(const std::vector<Json>& formats) {
  return {{"type", "sequence"}, {"elements", formats}};
}
inline Json one_of(const std::vector<Json>& formats) { return {{"type", "or"}, {"elements", formats}}; }
inline Json text_without(const std::set<std::string_view>& marks) {
  return {{"type", "any_text"}, {"excludes", marks}};
}

// Only compile_structure() understands these formats; XGrammar does not.
inline Json schema_at(std::size_t index) { return {{"type", "schema"}, {"index", index}}; }
inline Json repeated(const Json& format) { return {{"type", "star"}, {"content", format}}; }
inline Json except(const Json& format, const Json& forbidden) {
  return {{"type", "except"}, {"content", format}, {"forbidden", forbidden}};
}
inline Json text_with(const Json& format) { return sequence({text_without({}), format, text_without({})}); }

// The format of the answers that `spec` allows: with reasoning and calls between marks, or in Harmony.
Json tagged_format(const ReplyRules& rules, const ReplySpec& spec);
Json harmony_format(const ReplyRules& rules, const ReplySpec& spec);

}  // namespace forerun
