#include "text/chat/messages.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "io/blanks.h"
#include "io/fields.h"
#include "io/request_json.h"
#include "text/chat/content.h"
#include "text/chat_template.h"
#include "text/reply/call_form.h"

namespace forerun {
namespace {

// Claude Code puts a line such as "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;" before its system
// prompt. It changes with every request, and would defeat the prefix cache.
void remove_billing_lines(std::string& text) {
  constexpr std::string_view kHeader = "x-anthropic-billing-header:";
  const auto first_of = [&](const char* letters, std::size_t from) {
    return std::min(text.find_first_of(letters, from), text.size());
  };
  const auto skip = [&](const char* letters, std::size_t from) {
    return std::min(text.find_first_not_of(letters, from), text.size());
  };
  std::string kept;
  std::size_t done = 0;
  for (std::size_t at = 0; (at = text.find(kHeader, at)) != std::string::npos;) {
    const bool starts_line = at == 0 || text[at - 1] == '\n';
    const std::size_t start = std::exchange(at, at + kHeader.size());
    if (!starts_line) continue;
    // The prompt may follow the last field on the same line.
    for (std::size_t sign = 0; sign = first_of("=; \r\n", skip(" ", at)), text[sign] == '=';)
      at = skip(";", first_of("; \r\n", sign));
    kept.append(text, done, start - done);
    done = at = skip(" \r\n", at);
  }
  if (done == 0) return;
  if (done == text.size()) kept.erase(kept.find_last_not_of("\r\n") + 1);
  text = kept.append(text, done);
}

// Templates iterate over the arguments, so truncated or non-object ones are wrapped as "raw_arguments".
Json arguments_as_object(Json arguments, int& values_left) {
  constexpr int kDepth = 100;  // a template's values may nest 128 levels, with the messages around these
  for (int encodings = 0; encodings < 2 && arguments.is_string(); ++encodings) {
    const auto& text = arguments.get_ref<const std::string&>();
    Json parsed = trimmed(text).empty() ? Json() : try_parse_embedded(text, kDepth, values_left);
    if (parsed.is_discarded()) break;
    arguments = std::move(parsed);
  }
  if (arguments.is_object()) return arguments;
  Json wrapped = Json::object();
  if (!arguments.is_null()) wrapped["raw_arguments"] = std::move(arguments);
  return wrapped;
}

void normalize_call(Json& call, int& values_left) {
  // A custom tool's call has free text for its input.
  if (call.contains("custom") && call["custom"].is_object() && !call.contains("function")) {
    call["function"] = {{"name", call["custom"].value("name", Json())},
                        {"arguments", {{"input", call["custom"].value("input", Json())}}}};
    call["type"] = "function";
    call.erase("custom");
  }
  Json& function = function_of(call);
  if (!function["name"].is_string()) function["name"] = "";
  function["arguments"] = arguments_as_object(std::move(function["arguments"]), values_left);
}

// Converts OpenAI's legacy `function_call` and "function" role, and uses `refusal` if there is no content.
void adopt_other_fields(Json& message) {
  if (message["role"] == "function") message["role"] = "tool";
  if (message.contains("function_call") && message["function_call"].is_object()) {
    if (!message["tool_calls"].is_array()) message["tool_calls"] = Json::array();
    Json call{{"id", ""}, {"type", "function"}, {"function", message["function_call"]}};
    message["tool_calls"].push_back(std::move(call));
  }
  message.erase("function_call");
  if ((message["content"].empty() || message["content"] == Json("")) &&
      message.value("refusal", Json()).is_string())
    message["content"] = Json(message["refusal"]);
}

// Whether no user or tool message follows.
bool is_newest(const Json& messages, std::size_t index) {
  return std::none_of(messages.begin() + static_cast<std::ptrdiff_t>(index) + 1, messages.end(),
                      [](const Json& later) {
                        return string_at(later, "role") == "user" || string_at(later, "role") == "tool";
                      });
}

// A bad image is an error only in the newest user message. Elsewhere it would fail every later turn.
ReadImage image_reader(const Json& messages, std::size_t index, const AddImage& add_image,
                       const Notify& notify) {
  return [&, index, number = 0](const Json& part) mutable {
    const std::string_view role = string_at(messages[index], "role");
    ++number;
    try {
      if (role != "user" && role != "tool") fail("only user messages and tool results may have images");
      add_image(image_file_of(part));
      return std::string(1, kImageMark);
    } catch (const PromptTooLong&) {
      throw;
    } catch (const Error& error) {
      if (role == "user" && is_newest(messages, index))
        fail("image {} of the last user message: {}", number, OptionText::of(error));
      notify("a conversation's image is replaced by a note, since it cannot be read");
      return fmt::format("[image left out: {}]", error.what());
    }
  };
}

}  // namespace

void normalize_messages(Json& messages, const Notify& notify, const AddImage& add_image) {
  if (!messages.is_array() || messages.empty())
    fail("messages is {}, but must be a list with at least one message", quote(messages));
  int values_left = kMaxRequestValues;
  Json kept = Json::array();
  for (std::size_t i = 0; i < messages.size(); ++i) {
    Json& message = messages[i];
    if (!message.is_object())
      fail("messages[{}] is {}, but must be an object with role and content", i, quote(message));
    const Fields fields(message, fmt::format("messages[{}].", i));
    const std::string role = fields.required_text("role");
    if (!message.contains("content") && role == "user")
      fields.refuse("content", "a string or a list of parts");
    adopt_other_fields(message);
    if (holds_data(message["content"])) message[kHoldsData] = true;
    if (!message["content"].is_string()) {
      message["content"] = text_of_content(
          message["content"], notify, add_image ? image_reader(messages, i, add_image, notify) : ReadImage());
    }
    const Json* reasoning = fields.find("reasoning_content");
    if (reasoning == nullptr) reasoning = fields.find("reasoning");
    if (reasoning != nullptr) message["reasoning_content"] = text_of_content(*reasoning, notify);
    // Remove an empty list, since templates test only whether the key is there.
    if (fields.objects("tool_calls").empty()) {
      message.erase("tool_calls");
    } else {
      for (Json& call : message["tool_calls"]) normalize_call(call, values_left);
    }
    if (role == "system" || role == "developer") {
      auto& text = message["content"].get_ref<std::string&>();
      const bool was_empty = text.empty();
      remove_billing_lines(text);
      if (text.empty() && !was_empty && (i + 1 < messages.size() || !kept.empty())) continue;
    }
    kept.push_back(std::move(message));
  }
  messages = std::move(kept);
}

}  // namespace forerun
