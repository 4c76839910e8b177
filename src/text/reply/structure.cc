#include "text/reply/structure.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/fields.h"
#include "text/json_schema/compiler.h"
#include "text/reply/format.h"

namespace forerun {
namespace {

constexpr std::size_t kMaxGrammarBytes = 1 << 20;

Json add_schema(ReplyStructure::Schema schema, ReplyStructure& structure) {
  structure.schemas.push_back(std::move(schema));
  return schema_at(structure.schemas.size() - 1);
}

Json content_format(const Grammar& grammar, ReplyStructure& structure) {
  if (grammar.kind == Grammar::Kind::kRegex) return pattern(grammar.text);
  if (grammar.kind == Grammar::Kind::kEbnf) return gbnf(grammar.text);
  return add_schema(
      {.json = std::make_shared<const Json>(parse_json(grammar.text, "the JSON schema", kUntrustedJson)),
       .is_strict = grammar.is_strict},
      structure);
}

std::vector<ReplySpec::Call> allowed_calls(const ReplyRules& rules, const Chat& chat, bool must_call,
                                           ReplyStructure& structure) {
  static const auto any_arguments = std::make_shared<const Json>(true);
  std::vector<ReplySpec::Call> calls;
  for (const Tool& tool : rules.tools) {
    if (!chat.required_tool.empty() && tool.name != chat.required_tool) continue;
    const bool is_constrained = tool.is_strict || must_call;
    calls.push_back(
        {tool.name,
         add_schema({is_constrained ? tool.parameters : any_arguments, tool.name, tool.is_strict}, structure),
         tool.is_strict});
  }
  return calls;
}

// The bracket that the content always starts with, or 0. Only then can a preamble be told from the content.
char opener_of(const Json& schema) {
  const json_schema::Types types = json_schema::root_types(schema);
  return types == json_schema::kObject ? '{' : types == json_schema::kArray ? '[' : '\0';
}

}  // namespace

std::string ReplyStructure::key() const {
  std::string text = dump_json(*format);
  std::size_t bytes = text.size();
  for (const Schema& schema : schemas) {
    const std::string own = dump_json(*schema.json);
    bytes += own.size();
    text += fmt::format("\n{}{}", schema.is_strict, own);
  }
  if (bytes > kMaxGrammarBytes)
    fail("the grammar and the schemas have {} bytes, and the most is {}; shorten them", bytes,
         kMaxGrammarBytes);
  return text;
}

std::optional<ReplyStructure> structure_of(const ReplyRules& rules, const Chat* chat,
                                           const std::optional<Grammar>& grammar) {
  const bool must_call = chat != nullptr && (chat->requires_tool_call || !chat->required_tool.empty());
  if (must_call && rules.tools.empty())
    fail("tool_choice asks for a call, but there are no tools; offer one");
  if (must_call && !chat->required_tool.empty() && rules.find(chat->required_tool) == nullptr)
    fail("tool_choice names {}, which is not among the tools; offer it", quote(chat->required_tool));
  const bool has_strict_tool = std::ranges::any_of(rules.tools, &Tool::is_strict);
  if (!must_call && !has_strict_tool && !grammar) return std::nullopt;

  const auto format_of = rules.syntax->is_harmony ? harmony_format : tagged_format;
  ReplyStructure structure{.syntax = rules.syntax};
  ReplySpec spec{
      .must_call = must_call,
      .is_single = chat != nullptr && (!chat->parallel_tool_calls || !chat->required_tool.empty())};
  if (chat != nullptr) spec.calls = allowed_calls(rules, *chat, must_call, structure);
  if (grammar && !must_call) {
    spec.content = content_format(*grammar, structure);
    if (grammar->kind == Grammar::Kind::kJsonSchema && !spec.calls.empty() &&
        !rules.syntax->calls.starts_bare())
      spec.opener = structure.answer_opener = opener_of(*structure.schemas.back().json);
    if (grammar->kind == Grammar::Kind::kEbnf) {
      structure.gbnf_tag =
          dump_json({{"type", "structural_tag"}, {"format", format_of(rules, {.content = spec.content})}});
    }
  }
  structure.format = std::make_shared<const Json>(format_of(rules, spec));
  return structure;
}

}  // namespace forerun
