#include "text/reply/syntax.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "text/reply/harmony.h"

namespace forerun {
namespace {

Syntax llama_syntax() {
  Syntax syntax{.calls = bare_json_form("parameters")};
  syntax.calls.is_single = true;
  return syntax;
}

Syntax make_syntax(ToolForm form) {
  switch (form) {
    case ToolForm::kHermes:
      return {.calls = hermes_form()};
    case ToolForm::kLlama:
      return llama_syntax();
    case ToolForm::kGranite:
      return {.calls = granite_form()};
    case ToolForm::kQwenXml:
      return {.calls = qwen_xml_form()};
    case ToolForm::kGemma:
      return {.think_open = "<|channel>thought",
              .think_close = "<channel|>",
              .calls = gemma_form(),
              .ends = {"<turn|>", "<|tool_response>"}};
    case ToolForm::kPython:
      return {.calls = python_form()};
    case ToolForm::kHarmony:
      return {.is_harmony = true,
              .may_think = true,
              .think_open = std::string(harmony::kAnalysis),
              .think_close = std::string(harmony::kFinal),
              .ends = {std::string(harmony::kReturn), std::string(harmony::kCall)}};
    case ToolForm::kUnknown:
      break;
  }
  return {.calls_note =
              "the chat template's form of tool calls is unknown, so only a JSON object with name and "
              "arguments is one"};
}

}  // namespace

std::string named_call_id(std::string_view name, int index) {
  return fmt::format("functions.{}:{}", name, index);
}

std::string Syntax::marks() const {
  using namespace harmony;
  if (is_harmony) return fmt::format("{} {} {} {} {}", kStart, kChannel, kConstrain, kMessage, kEnd);
  const std::vector<std::string_view> all{
      think_open,          think_close,          content_open,    content_close,    calls.open,
      calls.call_open,     calls.lead,           calls.head,      calls.foot,       calls.call_close,
      calls.separator,     calls.close,          calls.postamble, calls.other_open, calls.style.quote,
      calls.style.key_tag, calls.style.value_end};
  return fmt::format("{}", fmt::join(all, " "));
}

const std::shared_ptr<const Syntax>& syntax_of(ToolForm form) {
  static const auto all = [] {
    std::vector<std::shared_ptr<const Syntax>> made;
    for (int each = 0; each <= static_cast<int>(ToolForm::kHarmony); ++each)
      made.push_back(std::make_shared<const Syntax>(make_syntax(static_cast<ToolForm>(each))));
    return made;
  }();
  return all[static_cast<int>(form)];
}

ToolForm form_mentioned_in(std::string_view source) {
  const std::pair<ToolForm, std::vector<std::string_view>> signs[] = {
      {ToolForm::kHarmony, {harmony::kChannel, harmony::kMessage}},
      {ToolForm::kGemma, {"<|tool_call>"}},
      {ToolForm::kQwenXml, {"<function=", "<parameter="}},
      {ToolForm::kGranite, {"<|tool_call|>"}},
      {ToolForm::kHermes, {"<tool_call>"}},
      {ToolForm::kPython, {"List of tools: ", "<|im_start|>"}},  // LFM2's templates mention no mark of a call
      {ToolForm::kLlama, {"ipython"}}};
  for (const auto& [form, marks] : signs) {
    if (std::ranges::all_of(marks, [&](auto mark) { return source.find(mark) != std::string_view::npos; }))
      return form;
  }
  return ToolForm::kUnknown;
}

}  // namespace forerun
