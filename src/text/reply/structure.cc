#include "text/reply/structure.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/fields.h"
#include "text/reply/format.h"
#include "text/reply/schema.h"
#include "text/reply/syntax.h"

namespace forerun {
namespace {

constexpr int kMostBlanks = 48;  // in a row, or a model may write nothing else

Json schema_format(const Json& schema, std::string_view style, ReplyStructure& structure) {
  return {{"type", "json_schema"},
          {"json_schema", adapt_schema(schema, structure.gaps)},
          {"style", style},
          {"max_whitespace_cnt", kMostBlanks}};
}

Json content_format(const Grammar& grammar, ReplyStructure& structure) {
  if (grammar.kind == Grammar::Kind::kRegex) {
    check_regex(grammar.text);
    return pattern(grammar.text);
  }
  if (grammar.kind == Grammar::Kind::kEbnf) return {{"type", "grammar"}, {"grammar", grammar.text}};
  return schema_format(parse_json(grammar.text, "the JSON schema", kUntrustedJson), "json", structure);
}

std::vector<Demands::Call> allowed_calls(const ReplyRules& rules, const Chat& chat,
                                         ReplyStructure& structure) {
  const Json loose{{"type", "object"}};
  std::vector<Demands::Call> calls;
  for (const Tool& tool : rules.tools) {
    if (!chat.required_tool.empty() && tool.name != chat.required_tool) continue;
    const bool is_bound = tool.is_strict || chat.requires_tool_call || !chat.required_tool.empty();
    calls.push_back({tool.name, schema_format(is_bound ? *tool.parameters : loose,
                                              syntax_of(rules.form).spelling.style, structure)});
  }
  return calls;
}

}  // namespace

std::optional<ReplyStructure> structure_of(const ReplyRules& rules, const Chat* chat,
                                           const std::optional<Grammar>& grammar) {
  const bool must_call = chat != nullptr && (chat->requires_tool_call || !chat->required_tool.empty());
  if (must_call && rules.tools.empty())
    fail("tool_choice asks for a call, but there are no tools; offer one");
  if (must_call && !chat->required_tool.empty() && rules.find(chat->required_tool) == nullptr)
    fail("tool_choice names {}, which is not among the tools; offer it", quote(chat->required_tool));
  const bool has_strict_tool = std::ranges::any_of(rules.tools, &Tool::is_strict);
  if (!must_call && !has_strict_tool && !grammar) return std::nullopt;

  // Loose tools beside strict ones must not get the request refused.
  ReplyStructure structure{.is_strict = (!grammar || grammar->is_strict) &&
                                        (!must_call || std::ranges::all_of(rules.tools, &Tool::is_strict))};
  Demands demands{
      .must_call = must_call,
      .is_single = chat != nullptr && (!chat->parallel_tool_calls || !chat->required_tool.empty())};
  if (chat != nullptr) demands.calls = allowed_calls(rules, *chat, structure);
  if (grammar && !must_call) demands.content = content_format(*grammar, structure);
  structure.tag =
      dump_json({{"type", "structural_tag"}, {"format", syntax_of(rules.form).format(rules, demands)}});
  if (structure.tag.size() > kMaxGrammarBytes) {
    fail("the grammar and the schemas have {} bytes, and the most is {}; shorten them", structure.tag.size(),
         kMaxGrammarBytes);
  }
  return structure;
}

}  // namespace forerun
