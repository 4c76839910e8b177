#include "text/reply/rules.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/fields.h"
#include "text/chat_template.h"

namespace forerun {

ToolForm tool_form_of(const ChatTemplate& chat_template) {
  if (chat_template.mentions("<function=") && chat_template.mentions("<parameter="))
    return ToolForm::kQwenXml;
  for (const ToolForm form : {ToolForm::kGranite, ToolForm::kHermes}) {
    if (chat_template.mentions(mark_of(form))) return form;
  }
  return chat_template.mentions("ipython") ? ToolForm::kLlama : ToolForm::kUnknown;
}

std::string_view mark_of(ToolForm form) {
  if (form == ToolForm::kGranite) return "<|tool_call|>";
  return form == ToolForm::kHermes || form == ToolForm::kQwenXml ? kCallOpen : "";
}

Thinking thinking_after(std::string_view prompt, std::string_view begun, const ChatTemplate& chat_template) {
  if (!chat_template.mentions(kThinkOpen) && !chat_template.mentions(kThinkClose)) return Thinking::kNever;
  if (begun.find(kThinkClose) != std::string_view::npos) return Thinking::kNever;
  if (begun.find(kThinkOpen) != std::string_view::npos) return Thinking::kIsOpen;
  prompt = prompt.substr(0, prompt.find_last_not_of(" \n") + 1);
  if (prompt.ends_with(kThinkOpen)) return Thinking::kIsOpen;
  return prompt.ends_with(kThinkClose) ? Thinking::kNever : Thinking::kMayOpen;
}

std::vector<Tool> read_tools(const Json& tools) {
  std::vector<Tool> found;
  for (std::size_t i = 0; tools.is_array() && i < tools.size(); ++i) {
    if (!tools[i].is_object()) continue;
    const Fields entry(tools[i], "tools[" + std::to_string(i) + "].");
    const Fields function = entry.object("function").value_or(entry);
    const std::optional<std::string> name = function.text("name");
    if (!name) continue;
    const std::optional<Fields> parameters = function.object("parameters");
    found.push_back(
        {*name,
         std::make_shared<const Json>(parameters && !parameters->json().empty()
                                          ? parameters->json()
                                          : Json{{"type", "object"}, {"additionalProperties", false}}),
         function.flag("strict").value_or(false)});
  }
  return found;
}

const Tool* ReplyRules::find(std::string_view name) const {
  const auto found = std::ranges::find(tools, name, &Tool::name);
  return found == tools.end() ? nullptr : &*found;
}

}  // namespace forerun
