// /v1/completions
#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "base/fail.h"
#include "io/request_json.h"
#include "server/api/choices.h"

namespace forerun::server {
namespace {

constexpr int kDefaultMaxTokens = 16;  // OpenAI's and vLLM's
constexpr std::size_t kMostRepeatedBytes = 32 << 20;

std::size_t count_characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](char byte) { return (byte & 0xC0) != 0x80; });
}

struct Echoes {
  std::vector<std::string> texts;  // by request; none without `echo`
  bool stand_alone = false;        // max_tokens is 0
};

class CompletionAnswer final : public ChoicesAnswer {
 public:
  CompletionAnswer(Order order, const Served& served, Delivery delivery, Echoes echoes)
      : ChoicesAnswer(std::move(order), served, delivery, {"cmpl-", "text_completion", "text_completion"}),
        echoes_(std::move(echoes)),
        offsets_(sequences()) {}

 private:
  void on_begin() override {}

  // The engine makes at least one token.
  void trim(Update& update) const override {
    if (!echoes_.stand_alone || !update.completion) return;
    update = {.completion = {{.finish_reason = FinishReason::kLength, .stats = update.completion->stats}},
              .prompt_tokens = std::move(update.prompt_tokens)};
  }

  Json choice_of(int sequence, const Update& update) override {
    const bool is_first = !offsets_[sequence];
    const std::string echo = is_first && !echoes_.texts.empty() ? echoes_.texts[sequence / order().n] : "";
    Json choice{{"text", echo + update.text}};
    if (is_first && delivery_.has_token_ids) choice["prompt_token_ids"] = prompt_of(sequence);
    std::size_t offset = offsets_[sequence].value_or(count_characters(echo));
    if (delivery_.has_logprobs) {
      Json& lists = choice["logprobs"];
      for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
        lists[key] = Json::array();
      if (is_first && !echoes_.texts.empty())
        list_prompt(prompt_of(sequence)[0], update.prompt_tokens, echo, lists);
      for (const ScoredToken& scored : update.tokens) {
        list(scored, offset, lists);
        offset += count_characters(served_.engine.token_bytes(scored.token));
      }
    }
    offsets_[sequence] = offset;
    return choice;
  }

  void list(const ScoredToken& scored, std::size_t offset, Json& lists) const {
    lists["tokens"].push_back(logprobs_.name_of(scored.token));
    lists["token_logprobs"].push_back(scored.logprob);
    lists["top_logprobs"].push_back(logprobs_.table(scored));
    lists["text_offset"].push_back(offset);
  }

  // The text lacks what the tokenizer added: BOS, or a space before the first word.
  void list_prompt(Token first, std::vector<ScoredToken> tokens, std::string_view text, Json& lists) const {
    tokens.insert(tokens.begin(), {first});
    std::size_t offset = 0;
    for (const ScoredToken& scored : tokens) {
      list(scored, offset, lists);
      std::string bytes = served_.engine.token_bytes(scored.token);
      if (offset == 0 && !text.starts_with(bytes)) bytes.erase(0, bytes.starts_with(' ') ? 1 : bytes.size());
      offset += count_characters(bytes);
    }
    lists["token_logprobs"][0] = lists["top_logprobs"][0] = nullptr;
  }

  Echoes echoes_;
  std::vector<std::optional<std::size_t>> offsets_;  // by sequence, in characters
};

// What each prompt of a list gets a copy of.
std::size_t repeated_bytes(const Request& request) {
  constexpr std::size_t kEntryBytes = 48;  // of a map or a list of strings
  const SamplingParams& sampling = request.sampling;
  std::size_t bytes =
      request.prediction.size() + (request.grammar ? request.grammar->text.size() : 0) +
      kEntryBytes * (sampling.logit_bias.size() + sampling.stop.size() + request.tree.size()) +
      sizeof(Token) * sampling.stop_token_ids.size();
  for (const std::string& stop : sampling.stop) bytes += stop.size();
  return bytes;
}

std::vector<decltype(Request::prompt)> read_prompts(const Fields& fields) {
  const char* wanted = "a string, a list of token ids, or a list of either";
  const Json* given = fields.find("prompt");
  if (given == nullptr) fields.refuse("prompt", wanted);
  const bool is_list = given->is_array() && !given->empty() && !given->front().is_number();
  std::vector<decltype(Request::prompt)> prompts;
  if (is_list && given->size() > kMaxSequences)
    fields.refuse("prompt", fmt::format("a list of at most {} prompts", kMaxSequences));
  for (const Json& prompt : std::span(is_list ? &given->front() : given, is_list ? given->size() : 1)) {
    if (prompt.is_string()) {
      prompts.emplace_back(prompt.get<std::string>());
    } else if (std::optional<std::vector<Token>> ids = token_ids_of(prompt)) {
      prompts.emplace_back(*std::move(ids));
    } else {
      fields.refuse("prompt", wanted);
    }
  }
  return prompts;
}

}  // namespace

std::unique_ptr<Answer> answer_completion(Json body, const Served& served) {
  const Fields fields(body, "");
  Delivery delivery = Delivery::take_from(body);
  delivery.has_logprobs = fields.find("logprobs") != nullptr && body["logprobs"] != false;
  const int alternatives = delivery.has_logprobs ? fields.integer("logprobs").value_or(0) : 0;
  if (alternatives < 0 || alternatives > 20) fields.refuse("logprobs", "from 0 to 20");
  const bool echoes_prompt = fields.flag("echo").value_or(false);
  const bool adds_special_tokens = fields.flag("add_special_tokens").value_or(true);
  Echoes echoes{.stand_alone = echoes_prompt && fields.integer("max_tokens") == 0};
  if (echoes.stand_alone) body["max_tokens"] = 1;
  if (fields.find("max_tokens") == nullptr && fields.find("n_predict") == nullptr)
    body["max_tokens"] = served.defaults.max_tokens.value_or(kDefaultMaxTokens);
  auto prompts = read_prompts(fields);
  body["prompt"] = "";
  erase_fields(body, {"echo", "add_special_tokens"});

  Order order = read_order(std::move(body), served);
  if (prompts.size() * order.n > kMaxSequences)
    fail("the prompts times n are {}, and the most is {}; send several requests", prompts.size() * order.n,
         kMaxSequences);
  if ((prompts.size() - 1) * repeated_bytes(order.requests[0]) > kMostRepeatedBytes)
    fail(
        "the prediction, the grammar, the biases and the stops, once for each prompt, are over {} bytes; "
        "send fewer prompts",
        kMostRepeatedBytes);
  order.requests[0].sampling.top_logprobs = alternatives;
  order.requests[0].sampling.prompt_logprobs = echoes_prompt && delivery.has_logprobs;
  order.requests.resize(prompts.size(), order.requests[0]);
  std::size_t echo_bytes_left = kMostDetokenizedBytes;
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    const auto* text = std::get_if<std::string>(&prompts[i]);
    if (echoes_prompt)
      echoes.texts.push_back(
          text ? *text : served.detokenize(std::get<std::vector<Token>>(prompts[i]), echo_bytes_left));
    if (!adds_special_tokens && text != nullptr) prompts[i] = served.engine.tokenize(prompts[i], false);
    order.requests[i].prompt = std::move(prompts[i]);
  }
  return std::make_unique<CompletionAnswer>(std::move(order), served, delivery, std::move(echoes));
}

}  // namespace forerun::server
