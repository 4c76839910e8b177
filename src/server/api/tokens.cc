#include "server/api/tokens.h"

#include <nlohmann/json.hpp>

#include "engine/openai_body.h"
#include "server/api/logprobs.h"
#include "server/api/messages_input.h"
#include "text/utf8.h"

namespace forerun::server {

Json tokenize(Json body, const Served& served) {
  const Fields fields(body, "");
  const std::optional<std::string> content = fields.text("content");
  const bool adds_special =
      content ? fields.flag("add_special").value_or(false) : fields.flag("add_special_tokens").value_or(true);
  const bool has_names = fields.flag("return_token_strs").value_or(false);
  const bool has_pieces = fields.flag("with_pieces").value_or(false);
  if (content) body["prompt"] = *content;
  erase_fields(body, {"content", "add_special", "add_special_tokens", "return_token_strs", "with_pieces"});
  const std::vector<Token> tokens =
      served.engine.tokenize(read_order(std::move(body), served).requests[0].prompt, adds_special);

  Json answer{{"count", tokens.size()},
              {"max_model_len", served.engine.info().max_model_len},
              {"tokens", tokens},
              {"token_strs", has_names ? Json::array() : Json()}};
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (has_names) answer["token_strs"].push_back(LogprobWriter{served.engine}.name_of(tokens[i]));
    if (!has_pieces) continue;
    const std::string bytes = served.engine.token_bytes(tokens[i]);
    const Json piece =
        is_valid_utf8(bytes) ? Json(bytes) : Json(std::vector<unsigned char>(bytes.begin(), bytes.end()));
    answer["tokens"][i] = {{"id", tokens[i]}, {"piece", piece}};
  }
  return answer;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): all routes have one signature
Json detokenize(Json body, const Served& served) {
  const Fields fields(body, "");
  served.name_for(fields.text("model"));
  const std::string text = served.engine.detokenize(read_token_ids(fields, "tokens", "a list of token ids"));
  return {{"prompt", text}, {"content", text}};
}

Json count_tokens(Json body, const Served& served) {
  const Order order = read_order(chat_of_message(std::move(body), served.notify), served);
  return {{"input_tokens", served.engine.tokenize(order.requests[0].prompt).size()}};
}

}  // namespace forerun::server
