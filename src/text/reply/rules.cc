#include "text/reply/rules.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/fields.h"

namespace forerun {

Thinking thinking_after(std::string_view prompt, std::string_view begun, const Syntax& syntax) {
  if (!syntax.may_think) return Thinking::kNever;
  const std::string_view open = syntax.think_open;
  const std::string_view close = syntax.think_close;
  if (begun.find(close) != std::string_view::npos) return Thinking::kNever;
  if (begun.find(open) != std::string_view::npos) return Thinking::kIsOpen;
  const auto trim_end = [](std::string_view text) {
    return text.substr(0, text.find_last_not_of(" \n") + 1);
  };
  if (trim_end(prompt).ends_with(open)) return Thinking::kIsOpen;
  if (prompt.ends_with(begun)) prompt.remove_suffix(begun.size());
  prompt = trim_end(prompt);
  if (!prompt.ends_with(close)) return Thinking::kMayOpen;
  prompt.remove_suffix(close.size());
  const bool skips_thought = !syntax.prompts_end_with_think_close || trim_end(prompt).ends_with(open);
  return skips_thought ? Thinking::kNever : Thinking::kMayOpen;
}

std::vector<Tool> read_tools(const Json& tools) {
  std::vector<Tool> found;
  for (std::size_t i = 0; tools.is_array() && i < tools.size(); ++i) {
    if (!tools[i].is_object()) continue;
    const Fields entry(tools[i], "tools[" + std::to_string(i) + "].");
    const Fields function = entry.object("function").value_or(entry);
    const std::optional<std::string> name = function.text("name");
    if (!name) continue;
    const Json* given = function.find("parameters");  // PHP writes an empty object as []
    const std::optional<Fields> parameters =
        given != nullptr && !given->empty() ? function.object("parameters") : std::nullopt;
    found.push_back(
        {*name,
         std::make_shared<const Json>(parameters ? parameters->json()
                                                 : Json{{"type", "object"}, {"additionalProperties", false}}),
         function.flag("strict").value_or(false)});
  }
  return found;
}

const Tool* ReplyRules::find(std::string_view name) const {
  const auto found = std::ranges::find(tools, name, &Tool::name);
  return found == tools.end() ? nullptr : &*found;
}

bool ReplyRules::may_call(std::string_view name, bool has_open_tag, bool is_checked) const {
  const Tool* tool = find(name);
  // Pass on a tagged call of an unknown tool, for the client to report, unless it is named "..." or "<name>".
  if (tool == nullptr)
    return has_open_tag && name.find_first_not_of('.') != std::string_view::npos && !name.starts_with('<');
  // A strict tool's grammar begins at the opening tag, so without it nothing has checked the arguments.
  return has_open_tag || !tool->is_strict || is_checked;
}

}  // namespace forerun
