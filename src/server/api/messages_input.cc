#include "server/api/messages_input.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "protocol/answer_json.h"
#include "server/api/chat_input.h"
#include "text/chat/content.h"

namespace forerun::server {
namespace {

void add_turn(const Fields& turn, const Notify& notify, Json& messages) {
  const std::string role = turn.required_text("role");
  const Json* content = turn.find("content");
  if (role == "user" && !turn.json().contains("content"))
    turn.refuse("content", "a text or a list of blocks");
  if (content == nullptr || !content->is_array())
    return add_message(messages, role, text_of_parts(turn, "content", notify));
  Json parts;
  std::optional<std::string> reasoning;
  Json calls;
  for (const Json& part : *content) {
    static const Json no_fields = Json::object();
    const Fields block(part.is_object() ? part : no_fields, "a block's ");
    const std::string type = block.text("type").value_or("");
    if (type == "thinking") {
      (reasoning ? *reasoning : reasoning.emplace()) += block.text("thinking").value_or("");
    } else if (type == "tool_use") {
      const Json* input = block.find("input");
      // A truncated tool call comes back with its text in partial_json.
      if (input == nullptr || input->empty()) input = block.find("partial_json");
      calls.push_back(tool_call_json(block.text("id").value_or(""), block.required_text("name"),
                                     input != nullptr ? *input : Json()));
    } else if (type == "tool_result") {
      Json result = content_of(block, "content", notify);
      if (block.flag("is_error").value_or(false)) {
        if (result.is_string()) result.get_ref<std::string&>().insert(0, "Error: ");
        if (result.is_array()) result.insert(result.begin(), "Error:");
      }
      add_message(messages, "tool", std::move(result));
      messages.back()["tool_call_id"] = block.text("tool_use_id").value_or("");
    } else if (type != "redacted_thinking") {
      parts.push_back(part);
    }
  }
  if (parts.is_null() && !reasoning && calls.is_null() && !content->empty()) return;
  add_message(messages, role,
              role == "user" && holds_image(parts) ? parts : Json(text_of_content(parts, notify)));
  if (holds_data(parts)) messages.back()[kHoldsData] = true;
  if (reasoning) messages.back()["reasoning_content"] = *std::move(reasoning);
  if (!calls.is_null()) messages.back()["tool_calls"] = std::move(calls);
}

Json read_turns(const Fields& fields, const Notify& notify) {
  Json messages = Json::array();
  if (std::string system = text_of_parts(fields, "system", notify); !system.empty())
    add_message(messages, "system", std::move(system));
  const std::vector<Fields> turns = fields.objects("messages");
  if (turns.empty()) fields.refuse("messages", "a list with at least one message");
  for (const Fields& turn : turns) add_turn(turn, notify, messages);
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
  const Fields fields(body, "");
  body["messages"] = read_turns(fields, notify);
  Json chat = Json::object();
  const Json& messages = body["messages"];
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
  if (const auto effort = output ? output->text("effort") : std::nullopt) chat["reasoning_effort"] = *effort;
  if (const auto format =
          output && output->find("format") ? output->object("format") : fields.object("output_format"))
    chat["response_format"] = format->json();
  erase_fields(body, {"system", "tools", "tool_choice", "stop_sequences", "thinking", "output_config",
                      "output_format", "cache_control"});
  body.update(chat);
  return body;
}

}  // namespace forerun::server
