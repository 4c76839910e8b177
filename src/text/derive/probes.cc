#include "text/derive/probes.h"

#include <nlohmann/json.hpp>

#include "forerun/error.h"
#include "io/blanks.h"
#include "text/derive/lexemes.h"

namespace forerun::probe {
namespace {

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string::npos; }

Json calls_of(const Turn& turn, bool as_text) {
  const Json arguments = turn.has_hard_arguments ? hard_arguments() : simple_arguments();
  Json calls = Json::array();
  for (int i = 0; i < turn.calls; ++i) {
    const std::string id = turn.ids == IdForm::kNamed
                               ? named_call_id(kNames[i], i)
                               : (turn.ids == IdForm::kAny ? "call_" : "") + std::string(kIds[i]);
    calls.push_back(
        {{"id", id},
         {"type", "function"},
         {"function", {{"name", kNames[i]}, {"arguments", as_text ? Json(arguments.dump()) : arguments}}}});
  }
  return calls;
}

void set_thought(Json& message, std::string_view thought) {
  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) message[key] = thought;
}

// The ways in which templates take a turn, the usual one first.
std::vector<Json> messages_for(const Turn& turn) {
  Json message{{"role", "assistant"}, {"content", turn.answers ? kAnswer : ""}};
  if (turn.thinks) set_thought(message, kThought);
  std::vector<Json> ways;
  if (turn.calls == 0) ways.push_back(message);
  for (int way = 0; way < 4 && turn.calls > 0; ++way) {
    ways.push_back(message);
    ways.back()["tool_calls"] = calls_of(turn, way % 2 == 1);
    if (way >= 2 || turn.has_null_content) ways.back()["content"] = nullptr;
  }
  if (turn.thinks && turn.answers) {
    message["content"] = {{{"type", "thinking"}, {"thinking", kThought}},
                          {{"type", "text"}, {"text", kAnswer}}};
    ways.push_back(message);
  }
  if (!turn.thinks) {  // some templates demand the field even so
    ways.push_back(Json(ways.front()));
    set_thought(ways.back(), "");
  }
  return ways;
}

// Templates differ in which variable turns reasoning on, and in whether it is on by default.
std::vector<Json> variables_for(const Turn& turn) {
  std::vector<Json> all{Json::object(),
                        {{"enable_thinking", true}, {"thinking", true}, {"reasoning_effort", "high"}},
                        {{"enable_thinking", false}, {"thinking", false}}};
  if (turn.thinks) std::swap(all[0], all[1]);
  // Some templates work only with tools.
  std::vector<Json> with_tools = all;
  for (Json& variables : with_tools) variables["tools"] = tools(turn.has_hard_arguments);
  if (turn.calls > 0) return with_tools;
  all.insert(all.end(), with_tools.begin(), with_tools.end());
  return all;
}

// What the template writes after the question: for `message`, or the generation prompt if that is null.
std::optional<std::string> after_question(const ChatTemplate& chat_template, const Json& message,
                                          Json variables) {
  Json messages = Json::array({{{"role", "user"}, {"content", kQuestion}}});
  if (!message.is_null()) messages.push_back(message);
  variables["add_generation_prompt"] = message.is_null();
  try {
    const std::string text = chat_template.render(messages, variables);
    if (!contains(text, kQuestion)) return std::nullopt;
    return text.substr(text.rfind(kQuestion) + kQuestion.size());
  } catch (const Error&) {
    return std::nullopt;
  }
}

// Whether the rendering has all of the turn. A template that prints a list of parts as data has not rendered
// it.
bool shows(const Rendering& rendering, const Turn& turn) {
  const std::string_view reply = rendering.reply();
  const bool prints_parts = contains(reply, "'text'") || contains(reply, R"("text": "Probe)");
  // Names alone do not show calls, since a template may list the tools after the turn.
  const bool has_arguments = turn.has_hard_arguments || contains(reply, kText);
  return !prints_parts && (!turn.thinks || contains(reply, kThought)) &&
         (!turn.answers || contains(reply, kAnswer)) &&
         (turn.calls == 0 ||
          (has_arguments && contains(reply, kNames[0]) && contains(reply, kNames[turn.calls - 1])));
}

}  // namespace

Json simple_arguments() { return {{kTextKey, kText}, {kNumberKey, Json::parse(kNumber)}}; }

Json hard_arguments() {
  return {{"probe_flag", false},
          {kTextKey, "if a < b:\n  say(\"it's\", [c & d]) ü"},
          {"probe_list", {1, "two"}},
          {"probe_object", {{kLastHardKey, true}}}};
}

Json tools(bool has_hard_arguments) {
  Json properties{{kTextKey, {{"type", "string"}}}, {kNumberKey, {{"type", "integer"}}}};
  if (has_hard_arguments) {
    const Json flag{{"type", "boolean"}};
    properties["probe_flag"] = flag;
    properties["probe_list"] = {{"type", "array"}, {"items", {{"type", "string"}}}};
    properties["probe_object"] = {
        {"type", "object"}, {"properties", Json::object()}, {"additionalProperties", flag}};
  }
  for (Json& property : properties) property["description"] = "A value.";
  const Json parameters{
      {"type", "object"}, {"properties", properties}, {"required", Json::array({kTextKey})}};
  Json all = Json::array();
  for (const std::string_view name : kNames) {
    all.push_back({{"type", "function"},
                   {"function", {{"name", name}, {"description", "A tool."}, {"parameters", parameters}}}});
  }
  return all;
}

std::string_view Rendering::reply() const {
  std::string_view reply = turn;
  std::string_view unmatched = prompt;
  take_common_start(reply, unmatched);
  // The prompt may end inside a lexeme, as >>> does in >>>name.
  const std::string_view own_text = trimmed(reply);
  if (own_text.starts_with(trimmed(unmatched)) && !trimmed(unmatched).empty())
    return reply.substr(start_in(reply, own_text) + trimmed(unmatched).size());
  // A prompt may have text that a past turn lacks, such as instructions, before the header that both have.
  const std::vector<std::string_view> extra = lexemes_of(unmatched);
  const std::vector<std::string_view> own = lexemes_of(reply);
  if (extra.size() > 1 && !own.empty() && own.front() == extra.back())
    reply.remove_prefix(end_in(reply, own.front()));
  return reply;
}

std::optional<Rendering> render(const ChatTemplate& chat_template, const Turn& turn) {
  for (const Json& variables : variables_for(turn)) {
    const std::optional<std::string> prompt = after_question(chat_template, nullptr, variables);
    if (!prompt) continue;
    for (const Json& message : messages_for(turn)) {
      Rendering rendering{*prompt, after_question(chat_template, message, variables).value_or("")};
      if (shows(rendering, turn)) return rendering;
    }
  }
  return std::nullopt;
}

}  // namespace forerun::probe
