#include "server/api/response_settings.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <utility>

namespace forerun::server {
namespace {

// The defaults replace members that are absent or null.
Json with_default_members(Json object, const Json& defaults) {
  for (const auto& [key, value] : defaults.items()) {
    if (object[key].is_null()) object[key] = value;
  }
  return object;
}

Json echoed_text_setting(const Fields& body) {
  Json text{{"format", {{"type", "text"}}}};
  const std::optional<Fields> given = body.object("text");
  if (!given) return text;
  if (const Json* verbosity = given->find("verbosity")) text["verbosity"] = *verbosity;
  if (const std::optional<Fields> format = given->object("format")) {
    const Json defaults = format->text("type") == "json_schema"
                              ? Json{{"name", "response"}, {"description", nullptr}, {"strict", false}}
                              : Json{{"type", "text"}};
    text["format"] = with_default_members(format->json(), defaults);
  }
  return text;
}

}  // namespace

std::string echoed_settings(const Fields& body) {
  // The server stores nothing and never truncates, whatever the request allows.
  std::string text = R"(,"previous_response_id":null,"store":false,"background":false,)"
                     R"("truncation":"disabled","service_tier":"default")";
  const auto add = [&](std::string_view key, const Json& value) {
    text.append(fmt::format(R"(,"{}":)", key)).append(dump_json(value));
  };
  const Json defaults{{"max_output_tokens", nullptr}, {"max_tool_calls", nullptr},
                      {"parallel_tool_calls", true},  {"tool_choice", "auto"},
                      {"safety_identifier", nullptr}, {"prompt_cache_key", nullptr},
                      {"metadata", Json::object()},   {"instructions", nullptr}};
  for (const auto& [key, otherwise] : defaults.items()) {
    const Json* given = body.find(key);
    add(key, given != nullptr ? *given : otherwise);
  }
  const std::optional<Fields> reasoning = body.object("reasoning");
  add("reasoning", reasoning
                       ? with_default_members(reasoning->json(), {{"effort", nullptr}, {"summary", nullptr}})
                       : Json());
  add("text", echoed_text_setting(body));

  const Json function_defaults{{"description", nullptr}, {"parameters", nullptr}, {"strict", false}};
  text += R"(,"tools":[)";
  const char* separator = "";
  for (const Fields& tool : body.objects("tools")) {
    text += std::exchange(separator, ",");
    text += tool.text("type") == "function" ? dump_json(with_default_members(tool.json(), function_defaults))
                                            : dump_json(tool.json());
  }
  text += ']';
  return text;
}

std::string echoed_sampling(const SamplingParams& sampling) {
  // Printed as floats, since as a double 0.7 would come back as 0.699999988.
  return fmt::format(
      R"(,"temperature":{},"top_p":{},"presence_penalty":{},"frequency_penalty":{},"top_logprobs":{})",
      sampling.temperature, sampling.top_p, sampling.presence_penalty, sampling.frequency_penalty,
      sampling.top_logprobs);
}

}  // namespace forerun::server
