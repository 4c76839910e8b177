#include <fmt/ranges.h>

#include "base/fail.h"
#include "text/reply/format.h"
#include "text/reply/mark.h"
#include "text/reply/scanning.h"

namespace forerun {
namespace {

// The preamble is bounded, so that a model that keeps writing prose must reach its content in the end.
constexpr int kLongestPreamble = 400;  // in characters

Json written(std::string_view mark) { return pattern(written_regex(mark)); }

// A mark with `name` in its name fields.
Json written_with(std::string_view mark, const std::string& name) {
  const std::size_t field = mark.find(kNameField);
  if (field == std::string_view::npos) return written(mark);
  return sequence(
      {written(mark.substr(0, field)), literal(name), written_with(mark.substr(field + 1), name)});
}

Json calls_format(const CallForm& form, const ReplySpec& spec) {
  const bool may_drop_open_tag = form.lead.starts_with('<') && trimmed(form.open).empty();
  Json begin = written(form.call_open + form.lead);
  if (may_drop_open_tag) begin = one_of({begin, written(form.lead)});
  std::vector<Json> all;
  all.reserve(spec.calls.size());
  for (const ReplySpec::Call& call : spec.calls) {
    const std::string name = form.spelled_name(call.name);
    all.push_back(sequence(
        {written_with(form.head, name), call.arguments, written_with(form.foot + form.call_close, name)}));
  }
  Json calls = sequence({begin, one_of(all)});
  if (!spec.is_single && !form.is_single)
    calls = sequence({calls, repeated(sequence({written(form.separator), calls}))});
  if (form.is_list) calls = sequence({written(" [ "), calls, written(" ]")});
  const Json open =
      form.other_open.empty() ? written(form.open) : one_of({written(form.open), written(form.other_open)});
  return sequence({open, calls, written(form.close)});
}

// A regex for any one of `marks`.
std::string any_mark(const std::vector<std::string_view>& marks) {
  std::vector<std::string> regexes;
  for (const std::string_view mark : marks) {
    if (!mark.empty()) regexes.push_back(accepted_regex(mark));
  }
  return fmt::format("({})", fmt::join(regexes, "|"));
}

// Matches the texts that have a mark which opens a call, and after it the start of one. An opening tag alone
// is harmless. A code fence after one counts too: a model that began a fence there could not write its call.
Json marked_call(const CallForm& form) {
  const std::string_view lead = trimmed(form.named_form().lead);
  std::vector<std::string_view> openers = form.openers();
  openers.push_back(form.other_open);
  std::vector<std::string_view> others = form.closers();
  others.insert(others.end(), openers.begin(), openers.end());
  std::vector<Json> starts;
  if (openers.size() > 1) {
    starts.push_back(
        pattern(fmt::format(R"({}([\s\[\],;`json]|{})*(\{{|``|{}))", any_mark(openers), any_mark(others),
                            lead.empty() ? R"([\w-])" : accepted_regex(lead))));
  }
  if (form.lead_opens()) starts.push_back(pattern(accepted_regex(form.lead + form.head)));
  return one_of(starts);
}

// Matches texts in which the parser could find a call that the grammar has not checked.
Json unchecked_call(const Syntax& syntax, const ReplySpec& spec) {
  const CallForm& form = syntax.calls;
  std::vector<Json> strict_names;
  for (const ReplySpec::Call& call : spec.calls) {
    if (call.is_strict) strict_names.push_back(literal(form.spelled_name(call.name)));
  }
  const Json any = text_without({});
  const Json unquoted = except(any, sequence({any, pattern(fmt::format("[{}]`", kBeforeCodeSpan))}));
  std::vector<Json> ways{sequence({unquoted, marked_call(form), any})};
  // The parser drops the mark that opens the content, so a bare call may follow it.
  const std::string start = fmt::format(R"((\s*{})?[\s\[]*)", accepted_regex(syntax.content_open));
  if (form.is_json() && form.starts_bare()) {
    const std::string before_name =
        start + fmt::format(R"re(\{{\s*("\w+".*)?"{}"\s*:\s*")re", accepted_regex(form.name_key));
    ways.push_back(sequence({pattern(before_name), one_of(strict_names), literal("\""), any}));
  } else if (form.head[0] == kNameField && (form.starts_bare() || form.lead.starts_with('<'))) {
    const char* arguments = form.style.kind == ArgumentStyle::Kind::kTags ? R"(\s*(<.*)?)" : R"(\s*[{(].*)";
    ways.push_back(sequence(
        {form.starts_bare() ? pattern(start) : sequence({unquoted, pattern(accepted_regex(form.lead))}),
         one_of(strict_names), pattern(accepted_regex(trimmed(form.head).substr(1)) + arguments)}));
  }
  return one_of(ways);
}

Json after_thinking_format(const Syntax& syntax, const ReplySpec& spec) {
  const CallForm& form = syntax.calls;
  Json calls = calls_format(form, spec);
  if (spec.must_call)
    return syntax.content_open.empty() ? calls : sequence({maybe(written(syntax.content_open)), calls});
  const Json unchecked = unchecked_call(syntax, spec);
  if (spec.opener != 0) {
    const Json preamble = pattern(fmt::format(R"([^\{}]{{0,{}}})", spec.opener, kLongestPreamble));
    return one_of({sequence({except(preamble, unchecked), calls}),
                   except(sequence({preamble, spec.content}), unchecked)});
  }
  if (!spec.content.is_null()) return one_of({calls, except(spec.content, unchecked)});
  if (!form.starts_bare()) return sequence({except(text_without({}), unchecked), maybe(calls)});
  if (form.is_json() && !form.is_list && form.openers().empty() && syntax.content_open.empty())
    return one_of({calls, sequence({pattern(R"([^{ \n\t\r])"), text_without({})})});
  const Json text = except(text_without({}), unchecked);
  if (form.openers().empty()) return one_of({calls, text});
  return one_of({calls, sequence({text, maybe(sequence({written(form.separator), calls}))})});
}

// Matches reasoning that is never closed. The parser accepts calls that end it, so it may end only with valid
// calls, and nothing before them may parse as one more. Calls in closed reasoning are unconstrained.
Json unclosed_thought_format(const Syntax& syntax, const ReplySpec& spec) {
  const CallForm& form = syntax.calls;
  const std::string_view lead = form.lead;
  const auto ending = [](const char* end) { return sequence({text_without({}), pattern(end)}); };
  const Json forbidden = one_of(
      {ending(form.style.kind == ArgumentStyle::Kind::kPython ? R"([})>][\s\[\],;]*)" : R"([}>][\s\[\],;]*)"),
       text_with(pattern(accepted_regex(lead.starts_with('<') ? lead : "<function="))),
       form.starts_bare() ? ending(R"([^\n])") : unchecked_call(syntax, spec)});
  return except(sequence({except(text_without({}), forbidden), calls_format(form, spec)}),
                text_with(literal(syntax.think_close)));
}

}  // namespace

Json tagged_format(const ReplyRules& rules, const ReplySpec& given) {
  const Syntax& syntax = *rules.syntax;
  ReplySpec spec = given;
  if (!spec.content.is_null() && !syntax.content_open.empty())
    spec.content = sequence({maybe(written(syntax.content_open + ' ')), spec.content});
  if (!spec.content.is_null() && !syntax.content_close.empty())
    spec.content = sequence({spec.content, maybe(written(' ' + syntax.content_close))});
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
  return one_of({sequence({pattern(R"([ \n]{0,2})"), literal(syntax.think_open), after_open}),
                 except(answer, thinking)});
}

}  // namespace forerun
