#include "base/fail.h"
#include "text/reply/format.h"
#include "text/reply/syntax.h"

namespace forerun {
namespace {

Json calls_format(const Syntax& syntax, const Demands& demands) {
  const Syntax::Spelling& spelling = syntax.spelling;
  Json tags = Json::array();
  for (const auto& [name, arguments] : demands.calls) {
    const std::string begin =
        fmt::format("{}{}{}", spelling.before_name, spelling.style == "json" ? dump_json(name) : name,
                    spelling.after_name);
    tags.push_back({{"type", "tag"}, {"begin", begin}, {"content", arguments}, {"end", spelling.end}});
  }
  // Llama's template refuses a message with several calls.
  Json calls{{"type", "tags_with_separator"},
             {"tags", tags},
             {"separator", spelling.separator},
             {"at_least_one", true},
             {"stop_after_first", demands.is_single || syntax.form == ToolForm::kLlama}};
  if (syntax.form != ToolForm::kGranite) return calls;
  return in_turn(
      {one_of({literal(syntax.call_open), literal(kCallOpen)}), literal("["), calls, literal("]")});
}

Json after_thinking_format(const Syntax& syntax, const Demands& demands) {
  if (demands.calls.empty()) return demands.content;
  Json calls = calls_format(syntax, demands);
  if (demands.must_call) return calls;
  if (!demands.content.is_null()) return one_of({calls, demands.content});
  if (!syntax.call_open.empty()) return in_turn({text_without({syntax.call_open, kCallOpen}), maybe(calls)});
  return one_of({calls, in_turn({pattern(R"([^{ \n\t\r])"), text_without({})})});
}

}  // namespace

Json tagged_format(const ReplyRules& rules, const Demands& demands) {
  const Syntax& syntax = syntax_of(rules.form);
  Json answer = after_thinking_format(syntax, demands);
  if (rules.thinking == Thinking::kNever) return answer;
  const bool is_open = rules.thinking == Thinking::kIsOpen;
  const Json thought = in_turn({{{"type", "tag"},
                                 {"begin", is_open ? "" : syntax.think_open},
                                 {"content", text_without({})},
                                 {"end", syntax.think_close}},
                                pattern(R"(\n{0,2})")});
  return in_turn({is_open ? thought : maybe(thought), answer});
}

}  // namespace forerun
