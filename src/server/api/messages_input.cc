#include "server/api/messages_input.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "server/api/chat_input.h"

namespace forerun::server {
namespace {

void add_turn(const Fields& turn, Json& messages) {
  const std::string role = turn.required_text("role");
  const Json* content = turn.find("content");
  if (content == nullptr || !content->is_array())
    return add_message(messages, role, turn.required_text("content"));
  std::optional<std::string> text;
  Json more = Json::object();
  for (const Fields& block : turn.objects("content")) {
    const std::string type = block.required_text("type");
    if (type == "text") {
      text = (text ? *text + '\n' : "") + block.required_text("text");
    } else if (type == "thinking") {
      more["reasoning_content"] = more.value("reasoning_content", "") + block.required_text("thinking");
    } else if (type == "tool_use") {
      const std::optional<Fields> input = block.object("input");
      more["tool_calls"].push_back(chat_call(block.required_text("id"), block.required_text("name"),
                                             input ? input->json() : Json::object()));
    } else if (type == "tool_result") {
      add_message(messages, "tool", text_of_parts(block, "content"));
      messages.back()["tool_call_id"] = block.required_text("tool_use_id");
    } else if (type != "redacted_thinking") {
      block.refuse("type", "text, thinking, tool_use or tool_result, since the model reads nothing else");
    }
  }
  if (!text && more.empty() && !content->empty()) return;
  add_message(messages, role, text.value_or(""));
  messages.back().update(more);
}

Json read_turns(Json& body) {
  // Claude Code starts each request with a different line of this kind, which would defeat the prefix cache.
  if (Json& system = body["system"]; system.is_array() && !system.empty() && system[0].contains("text") &&
                                     system[0]["text"].dump().starts_with("\"x-anthropic-billing-header")) {
    system.erase(0);
  }
  const Fields fields(body, "");
  Json messages = Json::array();
  if (const std::string system = text_of_parts(fields, "system"); !system.empty())
    add_message(messages, "system", system);
  const std::vector<Fields> turns = fields.objects("messages");
  if (turns.empty()) fields.refuse("messages", "a list with at least one message");
  for (const Fields& turn : turns) add_turn(turn, messages);
  return messages;
}

void read_tools(const Fields& fields, const Notify& notify, Json& chat) {
  for (const Fields& tool : fields.objects("tools")) {
    if (const std::string type = tool.text("type").value_or("custom"); type == "custom") {
      chat["tools"].push_back(chat_tool(tool, "input_schema"));
    } else {
      notify(fmt::format("a tool of the type {} is left out, since it has no schema", quote(type)));
    }
  }
  const std::optional<Fields> choice = fields.object("tool_choice");
  if (!choice) return;
  const std::string type = choice->required_text("type");
  if (type == "tool") {
    chat["tool_choice"]["function"]["name"] = choice->required_text("name");
  } else if (type == "any" || type == "auto" || type == "none") {
    chat["tool_choice"] = type == "any" ? "required" : type;
  } else {
    choice->refuse("type", "auto, any, tool or none");
  }
  chat["parallel_tool_calls"] = !choice->flag("disable_parallel_tool_use").value_or(false);
}

}  // namespace

Json chat_of_message(Json body, const Notify& notify) {
  Json chat{{"messages", read_turns(body)}};
  const Fields fields(body, "");
  const Json& messages = chat["messages"];
  if (!messages.empty() && messages.back()["role"] == "assistant" && !messages.back().contains("tool_calls"))
    chat["continue_final_message"] = true;
  read_tools(fields, notify, chat);
  if (const Json* stops = fields.find("stop_sequences")) chat["stop"] = *stops;
  if (const std::optional<Fields> thinking = fields.object("thinking")) {
    const std::optional<Fields> given = fields.object("chat_template_kwargs");
    Json& variables = chat["chat_template_kwargs"] = given ? given->json() : Json::object();
    variables.emplace("enable_thinking", thinking->required_text("type") != "disabled");
  }
  const std::optional<Fields> output = fields.object("output_config");
  if (const auto format =
          output && output->find("format") ? output->object("format") : fields.object("output_format"))
    chat["response_format"] = format->json();
  erase_fields(body, {"system", "tools", "tool_choice", "stop_sequences", "thinking", "output_config",
                      "output_format", "cache_control"});
  body.update(chat);
  return body;
}

}  // namespace forerun::server
