#include "text/reply/syntax.h"

#include <algorithm>

#include "text/chat_template.h"
#include "text/reply/harmony.h"
#include "text/reply/preamble_parser.h"

namespace forerun {
namespace {

// The order matters: a template gets the first form for which it contains all the `signs`.
const std::vector<Syntax>& all_syntaxes() {
  static const std::vector<Syntax> all{
      {.form = ToolForm::kHarmony,
       .signs = {harmony::kChannel, harmony::kMessage},
       .think_open = harmony::kAnalysis,
       .think_close = harmony::kFinal,
       .more_marks = {harmony::kStart, harmony::kChannel, harmony::kConstrain, harmony::kMessage,
                      harmony::kEnd},
       .ends = {harmony::kReturn, harmony::kCall},
       .parse = harmony::parse,
       .format = harmony::answer_format,
       .adapt = harmony::adapt_conversation},
      {.form = ToolForm::kGemma,
       .signs = {"<|tool_call>"},
       .think_open = "<|channel>thought",
       .think_close = "<channel|>",
       .call_open = "<|tool_call>",
       .call_close = "<tool_call|>",
       .call_lead = "call:",
       .read_call = read_gemma_call,
       .spelling = {"<|tool_call>call:", "", "<tool_call|>", json_schema::Style::kGemma, ""},
       .more_marks = {"<|channel>", kGemmaQuote},
       .ends = {"<turn|>", "<|tool_response>"}},
      {.form = ToolForm::kQwenXml,
       .signs = {"<function=", "<parameter="},
       .call_open = kCallOpen,
       .spelling = {"<tool_call>\n<function=", ">\n", "\n</function>\n</tool_call>",
                    json_schema::Style::kXml}},
      {.form = ToolForm::kGranite,
       .signs = {"<|tool_call|>"},
       .call_open = "<|tool_call|>",
       .spelling = {.separator = ", "}},
      {.form = ToolForm::kHermes,
       .signs = {kCallOpen},
       .call_open = kCallOpen,
       .spelling = {.before_name = "<tool_call>\n{\"name\": ", .end = "}\n</tool_call>"}},
      {.form = ToolForm::kLlama, .signs = {"ipython"}, .spelling = {.after_name = R"(, "parameters": )"}},
      {.form = ToolForm::kUnknown}};
  return all;
}

}  // namespace

std::vector<std::string_view> Syntax::marks() const {
  std::vector<std::string_view> all = more_marks;
  for (const std::string_view tag : {think_open, think_close, call_open, call_close}) all.push_back(tag);
  return all;
}

const Syntax& syntax_of(ToolForm form) { return *std::ranges::find(all_syntaxes(), form, &Syntax::form); }

const Syntax& syntax_of(const ChatTemplate& chat_template) {
  return *std::ranges::find_if(all_syntaxes(), [&](const Syntax& syntax) {
    return std::ranges::all_of(syntax.signs,
                               [&](std::string_view sign) { return chat_template.mentions(sign); });
  });
}

std::unique_ptr<ReplyParser> parse_reply(const ReplyRules& rules) {
  std::unique_ptr<ReplyParser> parser = syntax_of(rules.form).parse(rules);
  return rules.answer_opener == 0 ? std::move(parser) : hold_preamble(std::move(parser), rules.answer_opener);
}

}  // namespace forerun
