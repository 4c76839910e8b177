#include "text/chat_messages.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/fields.h"

namespace forerun {
namespace {

std::string content_of(const Fields& message) {
  const Json* content = message.find("content");
  if (content == nullptr && (message.text("role") == "assistant" || message.text("role") == "tool"))
    return "";
  if (content != nullptr && content->is_string()) return content->get<std::string>();
  const char* wanted = "a string or a list of text parts";
  if (content == nullptr || !content->is_array()) message.refuse("content", wanted);
  std::string joined;
  for (const Json& part : *content) {
    if (!part.contains("text") || !part["text"].is_string()) message.refuse("content", wanted);
    joined += (&part == &content->front() ? "" : "\n") + part["text"].get<std::string>();
  }
  return joined;
}

void parse_arguments(Json& calls) {
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (!calls[i].contains("function") || !calls[i]["function"].contains("arguments")) continue;
    Json& arguments = calls[i]["function"]["arguments"];
    if (arguments == Json("")) arguments = Json::object();
    if (!arguments.is_string()) continue;
    // A call that was cut comes back as it was given.
    if (Json parsed = try_parse_json(arguments.get<std::string>()); !parsed.is_discarded())
      arguments = std::move(parsed);
  }
}

}  // namespace

void adapt_messages(Json& messages, bool keep_developer) {
  if (!messages.is_array() || messages.empty())
    fail("messages is {}, but must be a list with at least one message", quote(messages));
  for (std::size_t i = 0; i < messages.size(); ++i) {
    Json& message = messages[i];
    if (!message.is_object())
      fail("messages[{}] is {}, but must be an object with role and content", i, quote(message));
    const std::string prefix = fmt::format("messages[{}].", i);
    const Fields fields(message, prefix);
    const std::optional<std::string> role = fields.text("role");
    if (!role) fields.refuse("role", "a string");
    if (role == "developer" && !keep_developer) message["role"] = "system";
    message["content"] = content_of(fields);
    if (const auto reasoning = fields.text("reasoning")) message.emplace("reasoning_content", *reasoning);
    // Templates ask whether the key is there.
    if (fields.is_null("tool_calls") || message.value("tool_calls", Json()) == Json::array())
      message.erase("tool_calls");
    if (const Json* calls = fields.find("tool_calls")) {
      if (!calls->is_array()) fields.refuse("tool_calls", "a list");
      parse_arguments(message["tool_calls"]);
    }
  }
}

}  // namespace forerun
