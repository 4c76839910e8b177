#include "server/api/chat_input.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "text/chat/content.h"

namespace forerun::server {

std::string text_of_parts(const Fields& owner, const char* key, const Notify& notify) {
  const Json* given = owner.find(key);
  return given != nullptr ? text_of_content(*given, notify) : "";
}

Json content_of(const Fields& owner, const char* key, const Notify& notify) {
  const Json* given = owner.find(key);
  if (given == nullptr || !holds_image(*given)) return text_of_parts(owner, key, notify);
  return given->is_array() ? *given : Json::array({*given});
}

Json chat_tool(const Fields& tool, const char* schema_key) {
  Json function{{"name", tool.required_text("name")}};
  if (const auto description = tool.text("description")) function["description"] = *description;
  if (const Json* schema = tool.find(schema_key)) function["parameters"] = *schema;
  if (tool.flag("strict").value_or(false)) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

void add_message(Json& messages, const std::string& role, Json content) {
  const bool is_leading = (role == "system" || role == "developer") &&
                          (messages.empty() || (messages.size() == 1 && messages[0]["role"] == "system"));
  if (is_leading && !messages.empty()) {
    messages[0]["content"].get_ref<std::string&>() += "\n\n" + content.get<std::string>();
  } else {
    messages.push_back(Json{{"role", is_leading ? "system" : role}, {"content", nullptr}});
    messages.back()["content"] = std::move(content);
  }
}

}  // namespace forerun::server
