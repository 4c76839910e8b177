#include "server/api/responses_input.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "protocol/answer_json.h"
#include "server/api/chat_input.h"
#include "text/chat/content.h"

namespace forerun::server {
namespace {

std::string full_name(const std::string& group, const std::string& name) {
  return group.empty() ? name : group + '.' + name;
}

// Consecutive reasoning, text and tool calls are merged into one assistant message.
Json& assistant_turn(Json& messages, bool adds_text) {
  const bool continues =
      !messages.empty() && messages.back()["role"] == "assistant" &&
      (!adds_text || (messages.back()["content"] == Json("") && !messages.back().contains("tool_calls")));
  if (!continues) add_message(messages, "assistant", "");
  return messages.back();
}

void add_item(const Fields& item, const Notify& notify, Json& messages) {
  const std::string type = item.text("type").value_or(
      item.find("role") == nullptr && item.find("id") != nullptr ? "item_reference" : "message");
  if (type == "message" && item.required_text("role") == "assistant") {
    assistant_turn(messages, true)["content"] = text_of_parts(item, "content", notify);
  } else if (type == "message") {
    const std::string role = item.required_text("role");
    add_message(
        messages, role,
        role == "user" ? content_of(item, "content", notify) : Json(text_of_parts(item, "content", notify)));
    const Json* content = item.find("content");
    if (content != nullptr && holds_data(*content)) messages.back()[kHoldsData] = true;
  } else if (type == "reasoning") {
    std::string text = text_of_parts(item, "content", notify);
    if (text.empty()) text = text_of_parts(item, "summary", notify);
    Json& reasoning = assistant_turn(messages, true)["reasoning_content"];
    if (reasoning.is_null()) reasoning = "";
    auto& all = reasoning.get_ref<std::string&>();
    all.append(all.empty() || text.empty() ? "" : "\n").append(text);
  } else if (type == "function_call" || type == "custom_tool_call") {
    const Json arguments = type == "function_call" ? item.json().value("arguments", Json())
                                                   : Json{{"input", item.json().value("input", Json(""))}};
    const std::string name = full_name(item.text("namespace").value_or(""), item.required_text("name"));
    assistant_turn(messages, false)["tool_calls"].push_back(
        tool_call_json(item.text("call_id").value_or(""), name, arguments));
  } else if (type == "computer_call") {
    Json arguments = Json::object();
    for (const char* key : {"action", "actions"}) {
      if (const Json* value = item.find(key)) arguments[key] = *value;
    }
    assistant_turn(messages, false)["tool_calls"].push_back(
        tool_call_json(item.text("call_id").value_or(""), "computer", arguments));
  } else if (type == "function_call_output" || type == "custom_tool_call_output" ||
             type == "computer_call_output") {
    add_message(messages, "tool", content_of(item, "output", notify));
    messages.back()["tool_call_id"] = item.text("call_id").value_or("");
  } else if (type == "item_reference") {
    notify(
        "a reference to a stored item is replaced by a note, since the server stores none; have the client "
        "send `store: false`");
    add_message(messages, "user", "[an earlier item left out: the server does not store items]");
  } else {
    // Any other item, such as a search that another provider ran, is shown to the model as text.
    add_message(messages, type.ends_with("_call") ? "assistant" : "user",
                text_of_content(item.json(), notify));
    messages.back()[kHoldsData] = true;
  }
}

Json read_items(const Fields& fields, const Notify& notify) {
  Json messages = Json::array();
  if (auto instructions = fields.text("instructions"))
    add_message(messages, "system", *std::move(instructions));
  const Json* input = fields.find("input");
  if (input == nullptr || input->empty()) fields.refuse("input", "a string or a list of items");
  if (input->is_string()) {
    add_message(messages, "user", input->get<std::string>());
  } else {
    for (const Fields& item : fields.objects("input")) add_item(item, notify, messages);
  }
  return messages;
}

void add_tools(const Fields& owner, const std::string& group, const Notify& notify, Json& chat,
               ToolOrigins& origins) {
  static const Json one_string = Json::parse(
      R"({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})");
  for (const Fields& tool : owner.objects("tools")) {
    const std::string type = tool.required_text("type");
    if (type == "namespace") {
      add_tools(tool, tool.required_text("name"), notify, chat, origins);
    } else if (type == "function" || type == "custom") {
      const ToolOrigin origin{type == "custom", group, tool.required_text("name")};
      Json& function = chat["tools"].emplace_back(chat_tool(tool, "parameters"))["function"];
      function["name"] = full_name(group, origin.name);
      if (origin.is_custom) function["parameters"] = one_string;
      origins[full_name(group, origin.name)] = origin;
    } else {
      notify(fmt::format("a tool of the type {} is left out, since the server runs no tools", quote(type)));
    }
  }
}

}  // namespace

Json chat_of_response(Json body, const Notify& notify, ToolOrigins& origins) {
  const Fields fields(body, "");
  for (const char* key : {"previous_response_id", "conversation", "prompt", "background"}) {
    if (const Json* value = fields.find(key); value != nullptr && *value != false)
      fail("{} needs stored state, and the server keeps none; send the whole conversation as input", key);
  }
  body["messages"] = read_items(fields, notify);
  Json chat = Json::object();
  add_tools(fields, "", notify, chat, origins);
  if (const Json* choice = fields.find("tool_choice"); choice != nullptr && choice->is_object()) {
    const Fields named(*choice, "tool_choice.");
    chat["tool_choice"]["function"]["name"] =
        full_name(named.text("namespace").value_or(""), named.required_text("name"));
  }
  if (fields.find("max_output_tokens") != nullptr) chat["max_tokens"] = fields.count("max_output_tokens");
  if (const auto text = fields.object("text")) {
    if (const auto format = text->object("format")) chat["response_format"] = format->json();
  }
  if (const auto reasoning = fields.object("reasoning")) {
    if (const auto effort = reasoning->text("effort")) chat["reasoning_effort"] = *effort;
  }
  erase_fields(body, {"input", "instructions", "tools", "max_output_tokens", "text", "reasoning", "include",
                      "truncation", "previous_response_id", "conversation", "prompt", "background"});
  body.update(chat);
  return body;
}

}  // namespace forerun::server
