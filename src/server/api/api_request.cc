#include "server/api/api_request.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/host_memory.h"
#include "io/request_json.h"
#include "protocol/openai_body.h"
#include "server/api/api_error.h"

namespace forerun::server {
namespace {

// Refuses fields that would change the answer if they were ignored.
void refuse_unsupported(const Fields& fields) {
  for (const auto& [key, fix] : {std::pair{"functions", "use tools"},
                                 {"prompt_logprobs", "use /v1/completions with echo and logprobs"},
                                 {"chat_template", "use --chat-template"},
                                 {"truncate_prompt_tokens", "shorten the prompt"},
                                 {"allowed_token_ids", "use logit_bias or a grammar"},
                                 {"bad_words", "use logit_bias"},
                                 {"use_beam_search", "use n"},
                                 {"audio", "the answer is text"}}) {
    const Json* value = fields.find(key);
    if (value != nullptr && !value->empty() && *value != false) fail("{} is not supported; {}", key, fix);
  }
}

// Limits the stop strings, since the whole batch waits while each token is searched for them.
void check_stops(const std::vector<std::string>& stops) {
  constexpr std::size_t kMaxStops = 256;
  constexpr std::size_t kMaxBytes = 16 << 10;
  std::size_t bytes = 0;
  for (const std::string& stop : stops) bytes += stop.size();
  if (stops.size() > kMaxStops || bytes > kMaxBytes)
    fail("there are {} stop strings of {} bytes, and the most is {} of {}; send fewer", stops.size(), bytes,
         kMaxStops, kMaxBytes);
}

void adopt_llama_cpp_names(Json& body) {
  for (const auto& [theirs, ours] :
       {std::pair{"n_predict", "max_tokens"}, {"repeat_penalty", "repetition_penalty"}}) {
    if (const Json value = body.value(theirs, Json()); body.value(ours, Json()).is_null() && !value.is_null())
      body[ours] = value;
    body.erase(theirs);
  }
  // In llama.cpp, -1 means no limit or no seed. vLLM reads a seed of -1 in the same way.
  for (const char* key : {"max_tokens", "seed"}) {
    if (body.value(key, Json()) == -1 && !body[key].is_number_unsigned()) body.erase(key);
  }
}

}  // namespace

std::string ServedModel::name_for(const std::optional<std::string>& asked) const {
  if (asked && std::ranges::count(names, *asked) > 0) return *asked;
  if (asked.value_or("").empty()) return names[0];
  const std::string what = fmt::format("the model {} is not served here", quote(asked.value_or("")));
  if (checks_names) throw ApiError(404, fmt::format("{}; ask for {}", what, names[0]), "model_not_found");
  notify(
      fmt::format("{}, so the one that is answers; with --served-model-name, other names are refused", what));
  return names[0];
}

std::string ServedModel::detokenize(const std::vector<Token>& tokens, std::size_t& bytes_left) const {
  for (const Token token : tokens) {
    const std::size_t bytes = engine.token_bytes(token).size();
    if (bytes > bytes_left)
      fail("the token ids stand for over {} bytes of text; send fewer", kMaxDetokenizedBytes);
    bytes_left -= bytes;
  }
  return engine.detokenize(tokens);
}

Json parse_body(std::string text) {
  // Refuse early: running out of memory while parsing could fail another request, or wake the OOM killer.
  constexpr std::size_t kSmallBody = 256 << 10;
  const std::size_t needed = 6 * text.size() + std::min<std::size_t>(32 * text.size(), 64 << 20);
  if (text.size() > kSmallBody && needed > free_host_memory()) throw std::bad_alloc();
  Json body = parse_request(std::move(text), "the body");
  if (!body.is_object()) fail("the body is {}, but must be a JSON object", quote(body));
  return body;
}

void erase_fields(Json& body, std::initializer_list<const char*> keys) {
  for (const char* key : keys) body.erase(key);
}

ApiRequest read_api_request(Json body, const ServedModel& served) {
  const Fields fields(body, "");
  ApiRequest api_request{.model = served.name_for(fields.text("model")),
                         .n = fields.count("n", 1),
                         .streams = fields.flag("stream").value_or(false)};
  if (api_request.n > kMaxChoices) fields.refuse("n", fmt::format("at most {}", kMaxChoices));
  if (fields.integer("best_of").value_or(api_request.n) != api_request.n)
    fields.refuse("best_of", "n, or absent");
  refuse_unsupported(fields);
  adopt_llama_cpp_names(body);
  erase_fields(body,
               {"n", "best_of", "service_tier", "safety_identifier", "prompt_cache_key", "cache_prompt"});
  api_request.requests.push_back(read_openai_body(body, served.defaults));
  check_stops(api_request.requests[0].sampling.stop);
  report_unknown_fields(body, served.notify);
  return api_request;
}

}  // namespace forerun::server
