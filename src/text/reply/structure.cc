#include "text/reply/structure.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fail.h"
#include "io/fields.h"
#include "text/reply/schema.h"

namespace forerun {
namespace {

constexpr int kMostBlanks = 48;  // in a row, or a model may write nothing else

Json literal(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
Json pattern(std::string_view text) { return {{"type", "regex"}, {"pattern", text}}; }
Json maybe(const Json& format) { return {{"type", "optional"}, {"content", format}}; }
Json joined(const char* how, const std::vector<Json>& formats) {
  return {{"type", how}, {"elements", formats}};
}
Json text_without(std::string_view mark) {
  return {{"type", "any_text"}, {"excludes", mark.empty() ? Json::array() : Json(std::set{mark, kCallOpen})}};
}

Json schema_format(const Json& schema, const char* style, ReplyStructure& structure) {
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

Json call_format(ToolForm form, const Tool& tool, ReplyStructure& structure) {
  std::string begin = fmt::format(R"({{"name": {}, "{}": )", dump_json(tool.name),
                                  form == ToolForm::kLlama ? "parameters" : "arguments");
  std::string end = "}";
  if (form == ToolForm::kQwenXml) {
    begin = fmt::format("<function={}>\n", tool.name);
    end = "\n</function>";
  }
  if (form == ToolForm::kQwenXml || form == ToolForm::kHermes) {
    begin.insert(0, "<tool_call>\n");
    end += "\n</tool_call>";
  }
  const Json content =
      schema_format(*tool.parameters, form == ToolForm::kQwenXml ? "qwen_xml" : "json", structure);
  return {{"type", "tag"}, {"begin", begin}, {"content", content}, {"end", end}};
}

Json calls_format(const ReplyRules& rules, const Chat& chat, ReplyStructure& structure) {
  Json tags = Json::array();
  for (const Tool& tool : rules.tools) {
    if (!chat.required_tool.empty() && tool.name != chat.required_tool) continue;
    const bool is_bound = tool.is_strict || chat.requires_tool_call || !chat.required_tool.empty();
    const Tool loose{tool.name, std::make_shared<const Json>(Json{{"type", "object"}})};
    tags.push_back(call_format(rules.form, is_bound ? tool : loose, structure));
  }
  // Llama's template refuses a message with several calls.
  const bool is_single =
      !chat.parallel_tool_calls || !chat.required_tool.empty() || rules.form == ToolForm::kLlama;
  Json calls{{"type", "tags_with_separator"},
             {"tags", tags},
             {"separator", rules.form == ToolForm::kGranite ? ", " : "\n"},
             {"at_least_one", true},
             {"stop_after_first", is_single}};
  if (rules.form != ToolForm::kGranite) return calls;
  return joined("sequence", {joined("or", {literal(mark_of(rules.form)), literal(kCallOpen)}), literal("["),
                             calls, literal("]")});
}

Json calls_or_text(const Json& calls, std::string_view mark) {
  if (!mark.empty()) return joined("sequence", {text_without(mark), maybe(calls)});
  return joined("or", {calls, joined("sequence", {pattern(R"([^{ \n\t\r])"), text_without("")})});
}

Json after_thinking(const Json& answer, Thinking thinking) {
  if (thinking == Thinking::kNever) return answer;
  const Json thought = joined("sequence", {{{"type", "tag"},
                                            {"begin", thinking == Thinking::kIsOpen ? "" : kThinkOpen},
                                            {"content", text_without("")},
                                            {"end", kThinkClose}},
                                           pattern(R"(\n{0,2})")});
  return joined("sequence", {thinking == Thinking::kIsOpen ? thought : maybe(thought), answer});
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
  Json answer = chat == nullptr || rules.tools.empty() ? Json() : calls_format(rules, *chat, structure);
  if (grammar && !must_call) {
    const Json content = content_format(*grammar, structure);
    answer = answer.is_null() ? content : joined("or", {answer, content});
  } else if (!must_call) {
    answer = calls_or_text(answer, mark_of(rules.form));
  }
  structure.tag = dump_json({{"type", "structural_tag"}, {"format", after_thinking(answer, rules.thinking)}});
  if (structure.tag.size() > kMaxGrammarBytes) {
    fail("the grammar and the schemas have {} bytes, and the most is {}; shorten them", structure.tag.size(),
         kMaxGrammarBytes);
  }
  return structure;
}

}  // namespace forerun
