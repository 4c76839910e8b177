#include "base/fail.h"
#include "text/reply/format.h"
#include "text/reply/syntax.h"

namespace forerun {
namespace {

// The preamble is bounded, so that a model that keeps writing prose must reach its content in the end.
constexpr int kLongestPreamble = 400;  // in characters

// A regex for part of a call's spelling that allows any short white space where it has a space or a newline.
std::string loosely(std::string_view spelling) {
  std::string text;
  for (const char byte : spelling) {
    if (std::ispunct(byte) != 0) text += '\\';
    text += byte == ' ' || byte == '\n' ? "[ \n\t\r]{0,4}" : std::string{byte};
  }
  return text;
}

Json spelt_name(const Syntax& syntax, const std::string& name) {
  return literal(syntax.spelling.style == json_schema::Style::kJson ? dump_json(name) : name);
}

Json calls_format(const Syntax& syntax, const Demands& demands) {
  const Syntax::Spelling& spelling = syntax.spelling;
  Json begin = pattern(loosely(spelling.before_name));
  if (syntax.form == ToolForm::kQwenXml) begin = one_of({begin, literal(syntax.call_lead)});
  const Json after_name = pattern(loosely(spelling.after_name));
  std::vector<Json> all;
  all.reserve(demands.calls.size());
  for (const auto& [name, arguments, is_strict] : demands.calls)
    all.push_back(in_turn({spelt_name(syntax, name), after_name, arguments}));
  Json call = in_turn({begin, one_of(all), pattern(loosely(spelling.end))});
  // Llama's template refuses a message with several calls.
  if (!demands.is_single && syntax.form != ToolForm::kLlama)
    call = in_turn({call, repeated(in_turn({pattern(loosely(spelling.separator)), call}))});
  if (syntax.form != ToolForm::kGranite) return call;
  return in_turn({one_of({literal(syntax.call_open), literal(kCallOpen)}), pattern(loosely(" [ ")), call,
                  pattern(loosely(" ]"))});
}

// Matches texts in which the parser could find a call that the grammar has not checked. An opening tag alone
// is harmless. A code fence after one counts too: a model that began a fence there could not write its call.
Json hidden_call(const Syntax& syntax, const Demands& demands) {
  std::vector<Json> strict_names;
  for (const Demands::Call& call : demands.calls) {
    if (call.is_strict) strict_names.push_back(spelt_name(syntax, call.name));
  }
  if (syntax.call_open.empty()) {
    return in_turn({pattern(R"re(\{\s*("(type|arguments|parameters)".*)?"name"\s*:\s*)re"),
                    one_of(strict_names), text_without({})});
  }
  const Json any = text_without({});
  const Json unquoted = except(any, in_turn({any, pattern(fmt::format("[{}]`", kBeforeCodeSpan))}));
  const Json mark =
      pattern(fmt::format(R"(({0}|{1})([\s\[\],;`json]|{0}|{2})*(\{{|``|{3}))", loosely(syntax.call_open),
                          loosely(kCallOpen), loosely(syntax.call_close), loosely(syntax.call_lead)));
  Json marked = in_turn({unquoted, mark, any});
  if (syntax.form != ToolForm::kQwenXml) return marked;
  const Json tag_or_end = maybe(in_turn({literal("<"), any}));
  return one_of({marked, in_turn({unquoted, literal(syntax.call_lead), one_of(strict_names),
                                  pattern(R"(>\s*)"), tag_or_end})});
}

Json after_thinking_format(const Syntax& syntax, const Demands& demands) {
  Json calls = calls_format(syntax, demands);
  if (demands.must_call) return calls;
  const Json hidden = hidden_call(syntax, demands);
  if (demands.opener != 0) {
    const Json words = pattern(fmt::format(R"([^\{}]{{0,{}}})", demands.opener, kLongestPreamble));
    return one_of(
        {in_turn({except(words, hidden), calls}), except(in_turn({words, demands.content}), hidden)});
  }
  if (!demands.content.is_null()) return one_of({calls, except(demands.content, hidden)});
  if (!syntax.call_open.empty()) return in_turn({except(text_without({}), hidden), maybe(calls)});
  return one_of({calls, in_turn({pattern(R"([^{ \n\t\r])"), text_without({})})});
}

// Matches reasoning that is never closed. The parser accepts calls that end it, so it may end only with valid
// calls, and nothing before them may parse as one more. Calls in closed reasoning are unconstrained.
Json unclosed_thought_format(const Syntax& syntax, const Demands& demands) {
  const auto ending = [](const char* end) { return in_turn({text_without({}), pattern(end)}); };
  const Json forbidden =
      one_of({ending(R"([}>][\s\[\],;]*)"), text_with(literal("<function=")),
              syntax.call_open.empty() ? ending(R"([^\n])") : hidden_call(syntax, demands)});
  return except(in_turn({except(text_without({}), forbidden), calls_format(syntax, demands)}),
                text_with(literal(syntax.think_close)));
}

}  // namespace

Json tagged_format(const ReplyRules& rules, const Demands& demands) {
  const Syntax& syntax = syntax_of(rules.form);
  Json answer = demands.calls.empty() ? demands.content : after_thinking_format(syntax, demands);
  if (rules.thinking == Thinking::kNever) return answer;
  const bool is_open = rules.thinking == Thinking::kIsOpen;
  const Json thought =
      in_turn({text_without({syntax.think_close}), literal(syntax.think_close), pattern(R"(\n{0,2})")});
  if (demands.calls.empty())
    return in_turn({is_open ? thought : maybe(in_turn({literal(syntax.think_open), thought})), answer});

  Json after_open = one_of({in_turn({thought, answer}), unclosed_thought_format(syntax, demands)});
  if (is_open) return after_open;
  const Json thinking = in_turn({pattern(R"(\s*)"), literal(syntax.think_open), text_without({})});
  return one_of(
      {in_turn({pattern(R"(\n{0,2})"), literal(syntax.think_open), after_open}), except(answer, thinking)});
}

}  // namespace forerun
