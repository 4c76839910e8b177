#include "protocol/answer_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace forerun {

Json speculation_json(const Stats& stats) {
  return {{"rounds", stats.rounds},
          {"drafted", stats.drafted},
          {"accepted", stats.accepted},
          {"accepted_by_depth", stats.accepted_by_depth},
          {"proposed", stats.proposed},
          {"drafted_by_depth", stats.drafted_by_depth},
          {"proposed_by_depth", stats.proposed_by_depth}};
}

void add_text(Json& message, ReplyPart::Kind kind, const std::string& text) {
  const auto append = [&](const char* key) {
    message.emplace(key, "").first->get_ref<std::string&>() += text;
  };
  if (kind == ReplyPart::Kind::kContent) return append("content");
  append("reasoning_content");  // llama.cpp's name
  append("reasoning");          // vLLM's
}

Json tool_call_json(const std::string& id, const std::string& name, const Json& arguments) {
  return {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}};
}

Json message_json(const Completion& completion, const std::function<std::string(int)>& id_of) {
  Json message{{"role", "assistant"}, {"content", ""}};
  Json calls = Json::array();
  for (const auto& [kind, text] : completion.parts) {
    if (kind == ReplyPart::Kind::kCall) {
      const int index = static_cast<int>(calls.size());
      calls.push_back(
          tool_call_json(completion.call_ids.empty() ? id_of(index) : completion.call_ids[index], text, ""));
    } else if (kind == ReplyPart::Kind::kArguments) {
      calls.back()["function"]["arguments"] = text;
    } else {
      add_text(message, kind, text);
    }
  }
  if (calls.empty()) return message;
  if (message["content"] == Json("")) message["content"] = nullptr;
  message["tool_calls"] = std::move(calls);
  return message;
}

bool ends_with_calls(const Completion& completion) {
  return completion.finish_reason == FinishReason::kStop && !completion.ends_inside_call &&
         !std::holds_alternative<std::string>(completion.stopped_by) &&
         std::ranges::count(completion.parts, ReplyPart::Kind::kCall, &ReplyPart::kind) > 0;
}

}  // namespace forerun
