#include "server/api/tokens.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "protocol/openai_body.h"
#include "server/api/logprobs.h"
#include "server/api/messages_input.h"
#include "text/utf8.h"

namespace forerun::server {

std::string tokenize(Json body, const ServedModel& served) {
  const Fields fields(body, "");
  std::optional<std::string> content = fields.text("content");
  const bool adds_special =
      content ? fields.flag("add_special").value_or(false) : fields.flag("add_special_tokens").value_or(true);
  const bool has_names = fields.flag("return_token_strs").value_or(false);
  const bool has_pieces = fields.flag("with_pieces").value_or(false);
  if (content) body["prompt"] = *std::move(content);
  erase_fields(body, {"content", "add_special", "add_special_tokens", "return_token_strs", "with_pieces"});
  const std::vector<Token> tokens =
      served.engine.tokenize(read_api_request(std::move(body), served).requests[0].prompt, adds_special);

  // Written as text, since a tree of a million tokens would be large.
  const auto list_of = [&](const auto& entry_of) {
    std::string list;
    for (const Token token : tokens) list.append(list.empty() ? "" : ",").append(dump_json(entry_of(token)));
    return '[' + std::move(list) + ']';
  };
  const auto id_of = [&](Token token) -> Json {
    if (!has_pieces) return token;
    const std::string bytes = served.engine.token_bytes(token);
    return {{"id", token},
            {"piece", is_valid_utf8(bytes) ? Json(bytes)
                                           : Json(std::vector<unsigned char>(bytes.begin(), bytes.end()))}};
  };
  const auto name_of = [&](Token token) { return LogprobWriter{served.engine}.name_of(token); };
  return fmt::format(R"({{"count":{},"max_model_len":{},"tokens":{},"token_strs":{}}})", tokens.size(),
                     served.engine.info().max_model_len, list_of(id_of),
                     has_names ? list_of(name_of) : "null");
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): all routes have one signature
std::string detokenize(Json body, const ServedModel& served) {
  const Fields fields(body, "");
  served.name_for(fields.text("model"));
  std::size_t bytes_left = kMaxDetokenizedBytes;
  const std::string text =
      dump_json(served.detokenize(read_token_ids(fields, "tokens", "a list of token ids"), bytes_left));
  return fmt::format(R"({{"prompt":{0},"content":{0}}})", text);
}

std::string count_tokens(Json body, const ServedModel& served) {
  const ApiRequest api_request = read_api_request(chat_of_message(std::move(body), served.notify), served);
  return dump_json({{"input_tokens", served.engine.tokenize(api_request.requests[0].prompt).size()}});
}

}  // namespace forerun::server
