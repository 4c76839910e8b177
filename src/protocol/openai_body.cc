#include "protocol/openai_body.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <ranges>
#include <string_view>

#include "base/fail.h"
#include "io/request_json.h"
#include "protocol/grammar_fields.h"
#include "protocol/tree_json.h"
#include "text/chat/content.h"

namespace forerun {
namespace {

// The fields that read_openai_body() reads, grouped by topic.
const std::vector<std::string_view> kReadFields[] = {
    {"messages", "prompt", "images", "documents", "cache_salt"},
    {"chat_template_kwargs", "add_generation_prompt", "continue_final_message", "reasoning_effort"},
    {"tools", "tool_choice", "parallel_tool_calls"},
    {"temperature", "top_p", "top_k", "min_p", "seed"},
    {"presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"},
    {"max_tokens", "max_completion_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos"},
    {"top_logprobs", "skip_special_tokens", "include_stop_str_in_output"},
    {"speculative", "draft_tokens", "eagle_choices", "prediction"},
    {"response_format", "structured_outputs", "json_schema", "grammar"},
    {"guided_json", "guided_json_object", "guided_regex", "guided_choice", "guided_grammar"}};
// Fields that cannot change the output, or that ask for what every output has.
constexpr std::string_view kHarmless[] = {"model", "user",     "stream",  "stream_options",
                                          "store", "metadata", "logprobs"};

// Fields that are accepted only with their neutral value. The server handles and removes some of them first.
const Json& unsupported_fields() {
  static const Json neutral = Json::parse(R"({"n": 1, "best_of": 1, "echo": false, "suffix": ""})");
  return neutral;
}

// Returns whether the model is offered the tools.
bool read_tool_choice(const Fields& fields, Chat& chat) {
  const Json* choice = fields.find("tool_choice");
  if (choice == nullptr || *choice == "auto") return true;
  if (*choice == "none") return false;
  if (fields.find("messages") == nullptr)
    fields.refuse("tool_choice", R"("auto" or "none" without messages)");
  chat.requires_tool_call = true;
  if (*choice == "required") return true;
  const auto function =
      choice->is_object() ? Fields(*choice, "tool_choice.").object("function") : std::nullopt;
  if (!function) fields.refuse("tool_choice", R"("auto", "none", "required" or {"function": {"name": ...}})");
  chat.required_tool = function->required_text("name");
  return true;
}

decltype(Request::prompt) read_prompt(const Fields& fields) {
  Chat chat;
  const bool offers_tools = read_tool_choice(fields, chat);
  const Json* messages = fields.find("messages");
  const Json* prompt = fields.find("prompt");
  if ((messages == nullptr) == (prompt == nullptr))
    fail("a request needs either messages or prompt, and not both");
  if (prompt != nullptr && prompt->is_string()) return prompt->get<std::string>();
  if (prompt != nullptr) return read_token_ids(fields, "prompt", "a string or a list of token ids");

  const std::optional<Fields> given = fields.object("chat_template_kwargs");
  Json variables = given ? given->json() : Json::object();
  if (const Json* tools = fields.find("tools"); tools != nullptr && offers_tools) variables["tools"] = *tools;
  if (const Json* documents = fields.find("documents")) variables.emplace("documents", Json(*documents));
  if (const auto adds = fields.flag("add_generation_prompt"))
    variables.emplace("add_generation_prompt", *adds);
  if (const auto effort = fields.text("reasoning_effort")) {
    variables.emplace("reasoning_effort", *effort);
    variables.emplace("enable_thinking", *effort != "none");
  }
  chat.messages_json = messages->dump();
  chat.variables_json = variables.dump();
  chat.parallel_tool_calls = fields.flag("parallel_tool_calls").value_or(true);
  chat.continue_final_message = fields.flag("continue_final_message").value_or(false);
  return chat;
}

std::string read_prediction(const Fields& prediction) {
  const Json* content = prediction.find("content");
  if (content == nullptr || !content->is_array()) return prediction.required_text("content");
  std::string joined;
  for (const Fields& part : prediction.objects("content")) joined += part.required_text("text");
  return joined;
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

std::vector<std::string> read_images(const Fields& fields) {
  const Json* given = fields.find("images");
  if (given == nullptr) return {};
  const char* wanted = "a list of data URLs or links";
  if (!given->is_array()) fields.refuse("images", wanted);
  std::vector<std::string> files;
  for (const Json& image : *given) {
    if (!image.is_string()) fields.refuse("images", wanted);
    try {
      files.push_back(file_or_link(image.get_ref<const std::string&>()));
    } catch (const Error& error) {
      fail("image {}: {}", files.size() + 1, error.what());
    }
  }
  return files;
}

}  // namespace

std::vector<Token> read_token_ids(const Fields& fields, const char* key, const char* wanted) {
  const Json* listed = fields.find(key);
  std::optional<std::vector<Token>> tokens = listed != nullptr ? token_ids_of(*listed) : std::nullopt;
  if (!tokens) fields.refuse(key, wanted);
  return *std::move(tokens);
}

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
  request.images = read_images(fields);
  if (const Json* choices = fields.find("eagle_choices")) request.tree = read_tree_choices(choices->dump());
  request.draft_tokens = fields.flag("speculative").value_or(true) ? fields.integer("draft_tokens") : 0;
  request.grammar = read_grammar(fields);
  constexpr std::size_t kLongestSalt = 4096;
  request.cache_salt = fields.text("cache_salt").value_or("");
  if (request.cache_salt.size() > kLongestSalt)
    fields.refuse("cache_salt", fmt::format("at most {} bytes long", kLongestSalt));
  if (const std::optional<Fields> prediction = fields.object("prediction"))
    request.prediction = read_prediction(*prediction);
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
  for (const auto& [key, target] : {std::pair{"top_k", &params.top_k},
                                    {"min_tokens", &params.min_tokens},
                                    {"top_logprobs", &params.top_logprobs}}) {
    *target = fields.integer(key).value_or(*target);
  }
  for (const auto& [key, target] : {std::pair{"ignore_eos", &params.ignore_eos},
                                    {"skip_special_tokens", &params.skip_special_tokens},
                                    {"include_stop_str_in_output", &params.include_stop_str_in_output}}) {
    *target = fields.flag(key).value_or(*target);
  }
  if (fields.find("stop_token_ids") != nullptr)
    params.stop_token_ids = read_token_ids(fields, "stop_token_ids", "a list of token ids");
  if (const Json* seed = fields.find("seed")) {
    if (!seed->is_number_integer() && !as_integer(*seed))
      fields.refuse("seed", "a whole number of at most 64 bits");
    params.seed = static_cast<std::uint64_t>(seed->get<std::int64_t>());
  }
  if (const Json* stops = fields.find("stop")) params.stop = read_stops(fields, *stops);
  if (const Json* biases = fields.find("logit_bias")) params.logit_bias = read_biases(fields, *biases);
  return request;
}

void report_unknown_fields(const Json& body, const Notify& notify) {
  constexpr int kMaxNamed = 8;
  int unknown = 0;
  for (const auto& [key, value] : body.items()) {
    const bool known = std::ranges::count(std::views::join(kReadFields), key) > 0 ||
                       std::ranges::count(kHarmless, key) > 0 || unsupported_fields().contains(key);
    if (!known && ++unknown <= kMaxNamed)
      notify(fmt::format("a request's field {} is unknown, and ignored", quote(key)));
  }
  if (unknown > kMaxNamed)
    notify(fmt::format("that request has {} more unknown fields", unknown - kMaxNamed));
}

}  // namespace forerun
