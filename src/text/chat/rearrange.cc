#include "text/chat/rearrange.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/chat_template.h"
#include "text/reply/harmony.h"

namespace forerun {
namespace {

constexpr const char* kPlaceholder = "(empty)";

bool has_role(const Json& message, const char* role) {
  return message["role"].get_ref<const std::string&>() == role;
}
bool is_system(const Json& message) { return has_role(message, "system") || has_role(message, "developer"); }
Json empty_turn(const char* role) { return {{"role", role}, {"content", ""}}; }
Json result_as_text(const Json& result) {
  return {{"role", "user"}, {"content", std::string(kResultHeading) + result["content"].get<std::string>()}};
}

void append_paragraph(Json& text, std::string more) {
  if (!text.is_string() || text.get_ref<const std::string&>().empty()) {
    text = std::move(more);
  } else if (!more.empty()) {
    text.get_ref<std::string&>().append("\n\n").append(more);
  }
}

// Builds a new message list by calling add(message, new list) for each message. Returns whether the number of
// messages changed.
bool rebuild(Json& messages, auto add) {
  Json rebuilt = Json::array();
  for (Json& message : messages) add(message, rebuilt);
  return std::exchange(messages, std::move(rebuilt)).size() != messages.size();
}

bool change_calls(Json& messages, auto change) {
  bool has_calls = false;
  for (Json& message : messages) {
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) change(message, call);
    has_calls = true;
  }
  return has_calls;
}

// For templates whose roles must alternate.
bool join_repeated_roles(Json& messages) {
  return rebuild(messages, [](Json& message, Json& list) {
    if (list.empty() || list.back()["role"] != message["role"] || has_role(message, "tool") ||
        list.back().contains("tool_calls"))
      return list.push_back(std::move(message));
    for (const char* key : {"content", "reasoning_content"}) {
      if (message.contains(key) && message[key].is_string()) append_paragraph(list.back()[key], message[key]);
    }
    if (message.contains("tool_calls")) list.back()["tool_calls"] = std::move(message["tool_calls"]);
  });
}

// For templates that need a user turn first, and an assistant turn between a tool result and a user turn.
bool add_missing_turns(Json& messages) {
  bool has_user = false;
  const bool has_added = rebuild(messages, [&](Json& message, Json& list) {
    if (!is_system(message) && !std::exchange(has_user, true) && !has_role(message, "user"))
      list.push_back(empty_turn("user"));
    if (has_role(message, "user") && !list.empty() && has_role(list.back(), "tool"))
      list.push_back(empty_turn("assistant"));
    list.push_back(std::move(message));
  });
  if (!has_user) messages.push_back(empty_turn("user"));
  return has_added || !has_user;
}

// For templates that refuse an empty turn.
bool fill_empty_turns(Json& messages) {
  bool has_changed = false;
  for (Json& message : messages) {
    if (message["content"] != Json("") || message.contains("tool_calls") || &message == &messages.back())
      continue;
    message["content"] = kPlaceholder;
    has_changed = true;
  }
  return has_changed;
}

// Qwen3.5's template needs at least one user turn that is not just a <tool_response>.
bool add_first_question(Json& messages) {
  const auto first = std::find_if_not(messages.begin(), messages.end(), is_system);
  messages.insert(first, Json{{"role", "user"}, {"content", kPlaceholder}});
  return true;
}

// Mistral's templates take only ids of nine letters or digits.
bool shorten_call_ids(Json& messages) {
  std::map<std::string, std::string> ids;
  const auto shorten = [&](Json& id) {
    id = ids.try_emplace(dump_json(id), fmt::format("call{:05}", ids.size() % 100'000)).first->second;
  };
  change_calls(messages, [&](Json& /*message*/, Json& call) { shorten(call["id"]); });
  for (Json& message : messages) {
    if (has_role(message, "tool")) shorten(message["tool_call_id"]);
  }
  return !ids.empty();
}

// For templates that concatenate the arguments with a string.
bool write_arguments_as_text(Json& messages) {
  return change_calls(messages, [](Json& /*message*/, Json& call) {
    Json& arguments = function_of(call)["arguments"];
    arguments = dump_json(arguments);
  });
}

// Some templates concatenate a `default` with a string, or read every property's `description`.
void complete_properties(Json& schema) {
  if (!schema.is_structured()) return;
  if (schema.contains("default") && !schema["default"].is_string())
    schema["default"] = dump_json(schema["default"]);
  for (const auto& entry : schema.items()) {
    if (entry.key() != "properties" || !entry.value().is_object()) {
      complete_properties(entry.value());
      continue;
    }
    for (Json& property : entry.value()) {
      if (!property.is_object()) property = Json::object();
      property.emplace("description", "");
      complete_properties(property);
    }
  }
}

}  // namespace

void write_calls_as_text(Json& messages, const CallForm& form) {
  for (Json& message : messages) {
    if (!message.contains("tool_calls")) continue;
    std::string calls = write_calls(form, message["tool_calls"]);
    message.erase("tool_calls");
    append_paragraph(message["content"], std::move(calls));
  }
}

int name_call_ids(Json& messages) {
  std::map<std::string, std::string> ids;  // clients may use an id again in a later turn
  int count = 0;
  for (Json& message : messages) {
    const auto known = ids.find(dump_json(message.value("tool_call_id", Json())));
    if (has_role(message, "tool") && known != ids.end()) message["tool_call_id"] = known->second;
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      std::string& id = ids[dump_json(call["id"])];
      call["id"] = id = named_call_id(function_of(call)["name"].get<std::string>(), count++);
    }
  }
  return count;
}

bool write_tools_as_text(Json& messages) {
  bool has_changed =
      std::ranges::any_of(messages, [](const Json& each) { return each.contains("tool_calls"); });
  write_calls_as_text(messages, bare_json_form("arguments"));
  for (Json& message : messages) {
    if (!has_role(message, "tool")) continue;
    message = result_as_text(message);
    has_changed = true;
  }
  if (has_changed) join_repeated_roles(messages);
  return has_changed;
}

void write_stray_results_as_text(Json& messages, bool users_may_interrupt) {
  bool follows_call = false;
  for (Json& message : messages) {
    if (!has_role(message, "tool")) {
      if (!users_may_interrupt || has_role(message, "assistant"))
        follows_call = message.contains("tool_calls");
    } else if (!follows_call) {
      message = result_as_text(message);
    }
  }
}

void write_result_images_as(Json& messages, std::string_view markup) {
  for (Json& message : messages) {
    if (has_role(message, "tool"))
      boost::replace_all(message["content"].get_ref<std::string&>(), std::string(1, kImageMark), markup);
  }
}

void complete_tools(Json& tools) {
  for (Json& tool : tools) {
    if (!tool.is_object()) continue;
    Json& function = function_of(tool);
    if (!function["description"].is_string()) function["description"] = "";
    Json& parameters = function["parameters"];
    if (!parameters.is_object()) parameters = Json::object();
    parameters.emplace("type", "object");
    parameters.emplace("properties", Json::object());
    complete_properties(parameters);
  }
}

void place_system_messages(Json& messages, SystemSupport support) {
  bool is_start = true;
  rebuild(messages, [&](Json& message, Json& list) {
    is_start = is_start && is_system(message);
    if (is_system(message) && !(is_start ? support.first : support.late)) message["role"] = "user";
    if (has_role(message, "developer") && !support.developer) message["role"] = "system";
    if (is_start && !list.empty() && !support.repeated)
      return append_paragraph(list.back()["content"], message["content"]);
    list.push_back(std::move(message));
  });
}

std::span<const Repair> repairs() {
  // separate_calls() is for Llama's templates, which take only one tool call per message.
  static constexpr Repair kRepairs[] = {join_repeated_roles, shorten_call_ids,        add_missing_turns,
                                        fill_empty_turns,    harmony::separate_calls, write_arguments_as_text,
                                        write_tools_as_text, add_first_question};
  return kRepairs;
}

}  // namespace forerun
