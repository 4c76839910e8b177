#include <nlohmann/json.hpp>

#include "io/fields.h"
#include "text/reply/harmony.h"

namespace forerun::harmony {
namespace {

std::string join_paragraphs(std::string first, std::string_view second) {
  first.append(first.empty() || second.empty() ? "" : "\n\n").append(second);
  return first;
}

// The template reads reasoning from `thinking`, and refuses a message that has it, content and a call.
void move_reasoning(Json& message) {
  std::string thinking(string_at(message, "thinking"));
  if (thinking.empty()) thinking = string_at(message, "reasoning_content");
  message.erase("thinking");
  if (thinking.empty()) return;
  if (message.contains("tool_calls")) {
    thinking = join_paragraphs(thinking, string_at(message, "content"));
    message["content"] = "";
  }
  message["thinking"] = thinking;
}

// The template shows only a message's first call, and names a result after the last call that it showed. So
// each call gets a message, followed by its result. A result that is moved leaves null in `messages`.
void add_each_call(Json& messages, std::size_t at, Json& adapted) {
  Json message = std::move(messages[at]);
  const Json calls = std::move(message["tool_calls"]);
  std::size_t first = at + 1;
  for (const Json& call : calls) {
    message["tool_calls"] = Json::array({call});
    adapted.push_back(std::exchange(message, {{"role", "assistant"}, {"content", ""}}));
    while (first < messages.size() && messages[first].is_null()) ++first;
    for (std::size_t i = first; i < messages.size(); ++i) {
      if (messages[i].is_null()) continue;
      if (string_at(messages[i], "role") != "tool") break;
      if (string_at(messages[i], "tool_call_id") != string_at(call, "id")) continue;
      adapted.push_back(std::exchange(messages[i], nullptr));
      break;
    }
  }
}

}  // namespace

bool separate_calls(Json& messages) {
  Json adapted = Json::array();
  for (std::size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].contains("tool_calls")) {
      add_each_call(messages, i, adapted);
    } else if (!messages[i].is_null()) {
      adapted.push_back(std::move(messages[i]));
    }
  }
  messages.swap(adapted);
  return messages.size() != adapted.size();
}

void adapt_conversation(Json& messages, Json& variables) {
  Json adapted = Json::array();
  std::string instructions;  // the template renders system text only from the first message
  for (Json& message : messages) {
    move_reasoning(message);
    if (const std::string_view role = string_at(message, "role"); role == "system" || role == "developer") {
      instructions = join_paragraphs(std::move(instructions), string_at(message, "content"));
    } else {
      adapted.push_back(std::move(message));
    }
  }
  separate_calls(adapted);
  if (!instructions.empty() || adapted.empty())
    adapted.insert(adapted.begin(), Json{{"role", "system"}, {"content", instructions}});
  messages = std::move(adapted);

  if (!variables.contains("tools") || !variables["tools"].is_array()) return;
  for (Json& tool : variables["tools"]) {  // the template fails on a tool without a description
    if (tool.contains("function") && tool["function"].is_object())
      tool["function"]["description"] = std::string(string_at(tool["function"], "description"));
  }
}

}  // namespace forerun::harmony
