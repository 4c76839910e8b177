#include "engine/openai_body.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <string_view>

#include "base/fail.h"
#include "engine/tree_json.h"
#include "io/fields.h"

namespace forerun {
namespace {

using namespace std::string_view_literals;

constexpr std::array kRead{"messages"sv,
                           "prompt"sv,
                           "tools"sv,
                           "tool_choice"sv,
                           "chat_template_kwargs"sv,
                           "max_tokens"sv,
                           "max_completion_tokens"sv,
                           "temperature"sv,
                           "top_p"sv,
                           "top_k"sv,
                           "min_p"sv,
                           "seed"sv,
                           "stop"sv,
                           "ignore_eos"sv,
                           "presence_penalty"sv,
                           "frequency_penalty"sv,
                           "repetition_penalty"sv,
                           "logit_bias"sv,
                           "eagle_choices"sv,
                           "speculative"sv,
                           "draft_tokens"sv};

// They say how to deliver or file an answer, or ask for what every answer has.
constexpr std::array kHarmless{"model"sv, "user"sv,     "stream"sv,  "stream_options"sv,
                               "store"sv, "metadata"sv, "logprobs"sv};

// Accepted only with the value that asks for nothing.
const Json& unsupported_fields() {
  static const Json neutral = Json::parse(R"({
    "n": 1, "best_of": 1, "echo": false, "suffix": "", "min_tokens": 0, "top_logprobs": 0, "stop_token_ids": [],
    "response_format": {"type": "text"}})");
  return neutral;
}

// Nothing can force the model to call a tool.
const Json* offered_tools(const Fields& fields) {
  const Json* choice = fields.find("tool_choice");
  if (choice == nullptr || *choice == "auto") return fields.find("tools");
  if (*choice != "none")
    fields.refuse("tool_choice", R"("auto", "none" or absent: nothing else is supported)");
  return nullptr;
}

decltype(Request::prompt) read_prompt(const Fields& fields) {
  const Json* tools = offered_tools(fields);
  const Json* messages = fields.find("messages");
  const Json* prompt = fields.find("prompt");
  if ((messages == nullptr) == (prompt == nullptr))
    fail("a request needs either messages or prompt, and not both");
  if (messages != nullptr) {
    Json variables =
        fields.object("chat_template_kwargs") ? *fields.find("chat_template_kwargs") : Json::object();
    if (tools != nullptr) variables["tools"] = *tools;
    return Chat{messages->dump(), variables.dump()};
  }
  if (prompt->is_string()) return prompt->get<std::string>();
  std::vector<Token> tokens;
  for (const Json& entry : *prompt) {
    const std::optional<int> token = as_integer(entry);
    if (!token || !prompt->is_array()) fields.refuse("prompt", "a string or a list of token ids");
    tokens.push_back(*token);
  }
  return tokens;
}

std::vector<std::string> read_stops(const Fields& fields, const Json& listed) {
  std::vector<std::string> stops;
  for (const Json& entry : listed) {  // a string iterates as a list of one
    if (!entry.is_string() || listed.is_object()) fields.refuse("stop", "a string or a list of strings");
    stops.push_back(entry.get<std::string>());
  }
  return stops;
}

std::map<Token, float> read_biases(const Fields& fields, const Json& listed) {
  const char* wanted = "an object from token ids to numbers, such as {\"42\": -100}";
  if (!listed.is_object()) fields.refuse("logit_bias", wanted);
  std::map<Token, float> biases;
  for (const auto& [key, bias] : listed.items()) {
    Token token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size() || !bias.is_number())
      fields.refuse("logit_bias", wanted);
    biases[token] = bias.get<float>();
  }
  return biases;
}

}  // namespace

Request read_openai_body(const Json& body, const SamplingParams& defaults) {
  if (!body.is_object())
    fail("the request is {}, but must be an object with messages or prompt", quote(body));
  const Fields fields(body, "");
  for (const auto& [key, neutral] : unsupported_fields().items()) {
    const Json* value = fields.find(key);
    if (value != nullptr && *value != neutral)
      fields.refuse(key, fmt::format("{} or absent: nothing else is supported", neutral.dump()));
  }

  Request request{read_prompt(fields), defaults};
  if (const Json* choices = fields.find("eagle_choices")) request.tree = read_tree_choices(choices->dump());
  request.draft_tokens = fields.flag("speculative").value_or(true) ? fields.integer("draft_tokens") : 0;
  SamplingParams& params = request.sampling;
  for (const auto& [key, target] : {std::pair{"temperature", &params.temperature},
                                    {"top_p", &params.top_p},
                                    {"min_p", &params.min_p},
                                    {"presence_penalty", &params.presence_penalty},
                                    {"frequency_penalty", &params.frequency_penalty},
                                    {"repetition_penalty", &params.repetition_penalty}}) {
    *target = static_cast<float>(fields.number(key).value_or(*target));
  }
  for (const char* key : {"max_tokens", "max_completion_tokens"}) {
    if (const std::optional<int> limit = fields.integer(key)) params.max_tokens = limit;
  }
  params.top_k = fields.integer("top_k").value_or(params.top_k);
  params.ignore_eos = fields.flag("ignore_eos").value_or(params.ignore_eos);
  if (const Json* seed = fields.find("seed")) {
    if (!seed->is_number_integer() && !as_integer(*seed))
      fields.refuse("seed", "a whole number of at most 64 bits");
    params.seed = static_cast<std::uint64_t>(seed->get<std::int64_t>());
  }
  if (const Json* stops = fields.find("stop")) params.stop = read_stops(fields, *stops);
  if (const Json* biases = fields.find("logit_bias")) params.logit_bias = read_biases(fields, *biases);
  return request;
}

std::vector<std::string> unknown_fields(const Json& body) {
  std::vector<std::string> unknown;
  for (const auto& [key, value] : body.items()) {
    const bool known = std::ranges::count(kRead, key) + std::ranges::count(kHarmless, key) > 0 ||
                       unsupported_fields().contains(key);
    if (!known) unknown.push_back(key);
  }
  return unknown;
}

}  // namespace forerun
