#include "base/fail.h"
#include "text/reply/format.h"
#include "text/reply/syntax.h"

namespace forerun {
namespace {

// The preamble is bounded, so that a model that keeps writing prose must reach its content in the end.
constexpr int kLongestPreamble = 400;  // in characters

// A regex for part of a call's spelling that allows any short white space where it has a space or a newline.
std::string loose_regex(std::string_view spelling) {
  std::string text;
  for (const char byte : spelling) {
    if (std::ispunct(byte) != 0) text += '\\';
    text += byte == ' ' || byte == '\n' ? "[ \n\t\r]{0,4}" : std::string{byte};
  }
  return text;
}

Json name_format(const Syntax& syntax, const std::string& name) {
  return literal(syntax.spelling.style == json_schema::Style::kJson ? dump_json(name) : name);
}

Json calls_format(const Syntax& syntax, const ReplySpec& spec) {
  const Syntax::Spelling& spelling = syntax.spelling;
  Json begin = pattern(loose_regex(spelling.before_name));
  if (syntax.form == ToolForm::kQwenXml) begin = one_of({begin, literal(syntax.call_lead)});
  const Json after_name = pattern(loose_regex(spelling.after_name));
  std::vector<Json> all;
  all.reserve(spec.calls.size());
  for (const auto& [name, arguments, is_strict] : spec.calls)
    all.push_back(sequence({name_format(syntax, name), after_name, arguments}));
  Json call = sequence({begin, one_of(all), pattern(loose_regex(spelling.end))});
  // Llama's template refuses a message with several calls.
  if (!spec.is_single && syntax.form != ToolForm::kLlama)
    call = sequence({call, repeated(sequence({pattern(loose_regex(spelling.separator)), call}))});
  if (syntax.form != ToolForm::kGranite) return call;
  return sequence({one_of({literal(syntax.call_open), literal(kCallOpen)}), pattern(loose_regex(" [ ")), call,
                   pattern(loose_regex(" ]"))});
}

// Matches texts in which the parser could find a call that the grammar has not checked. An opening tag alone
// is harmless. A code fence after one counts too: a model that began a fence there could not write its call.
Json unchecked_call(const Syntax& syntax, const ReplySpec& spec) {
  std::vector<Json> strict_names;
  for (const ReplySpec::Call& call : spec.calls) {
    if (call.is_strict) strict_names.push_back(name_format(syntax, call.name));
  }
  if (syntax.call_open.empty()) {
    return sequence({pattern(R"re(\{\s*("(type|arguments|parameters)".*)?"name"\s*:\s*)re"),
                     one_of(strict_names), text_without({})});
  }
  const Json any = text_without({});
  const Json unquoted = except(any, sequence({any, pattern(fmt::format("[{}]`", kBeforeCodeSpan))}));
  const Json mark = pattern(fmt::format(R"(({0}|{1})([\s\[\],;`json]|{0}|{2})*(\{{|``|{3}))",
                                        loose_regex(syntax.call_open), loose_regex(kCallOpen),
                                        loose_regex(syntax.call_close), loose_regex(syntax.call_lead)));
  Json marked = sequence({unquoted, mark, any});
  if (syntax.form != ToolForm::kQwenXml) return marked;
  const Json tag_or_end = maybe(sequence({literal("<"), any}));
  return one_of({marked, sequence({unquoted, literal(syntax.call_lead), one_of(strict_names),
                                   pattern(R"(>\s*)"), tag_or_end})});
}

Json after_thinking_format(const Syntax& syntax, const ReplySpec& spec) {
  Json calls = calls_format(syntax, spec);
  if (spec.must_call) return calls;
  const Json unchecked = unchecked_call(syntax, spec);
  if (spec.opener != 0) {
    const Json preamble = pattern(fmt::format(R"([^\{}]{{0,{}}})", spec.opener, kLongestPreamble));
    return one_of({sequence({except(preamble, unchecked), calls}),
                   except(sequence({preamble, spec.content}), unchecked)});
  }
  if (!spec.content.is_null()) return one_of({calls, except(spec.content, unchecked)});
  if (!syntax.call_open.empty()) return sequence({except(text_without({}), unchecked), maybe(calls)});
  return one_of({calls, sequence({pattern(R"([^{ \n\t\r])"), text_without({})})});
}

// Matches reasoning that is never closed. The parser accepts calls that end it, so it may end only with valid
// calls, and nothing before them may parse as one more. Calls in closed reasoning are unconstrained.
Json unclosed_thought_format(const Syntax& syntax, const ReplySpec& spec) {
  const auto ending = [](const char* end) { return sequence({text_without({}), pattern(end)}); };
  const Json forbidden =
      one_of({ending(R"([}>][\s\[\],;]*)"), text_with(literal("<function=")),
              syntax.call_open.empty() ? ending(R"([^\n])") : unchecked_call(syntax, spec)});
  return except(sequence({except(text_without({}), forbidden), calls_format(syntax, spec)}),
                text_with(literal(syntax.think_close)));
}

}  // namespace

Json tagged_format(const ReplyRules& rules, const ReplySpec& spec) {
  const Syntax& syntax = syntax_of(rules.form);
  Json answer = spec.calls.empty() ? spec.content : after_thinking_format(syntax, spec);
  if (rules.thinking == Thinking::kNever) return answer;
  const bool is_open = rules.thinking == Thinking::kIsOpen;
  const Json thought =
      sequence({text_without({syntax.think_close}), literal(syntax.think_close), pattern(R"(\n{0,2})")});
  if (spec.calls.empty())
    return sequence({is_open ? thought : maybe(sequence({literal(syntax.think_open), thought})), answer});

  Json after_open = one_of({sequence({thought, answer}), unclosed_thought_format(syntax, spec)});
  if (is_open) return after_open;
  const Json thinking = sequence({pattern(R"(\s*)"), literal(syntax.think_open), text_without({})});
  return one_of(
      {sequence({pattern(R"(\n{0,2})"), literal(syntax.think_open), after_open}), except(answer, thinking)});
}

}  // namespace forerun
