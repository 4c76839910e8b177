// /v1/completions
#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "base/fail.h"
#include "io/request_json.h"
#include "server/api/choices.h"
#include "text/utf8.h"

namespace forerun::server {
namespace {

constexpr int kDefaultMaxTokens = 16;  // OpenAI's and vLLM's
constexpr std::size_t kMaxRepeatedBytes = 32 << 20;

struct Echo {
  std::vector<std::string> texts;  // by request; none without `echo`
  bool is_whole_answer = false;    // max_tokens is 0, so only the prompt is returned
};

// A token in a choice's logprobs.
struct LogprobEntry {
  Token token;
  const ScoredToken* scored = nullptr;  // a prompt's first token has no score
  std::size_t offset = 0;               // in characters
};

class CompletionAnswer final : public ChoicesAnswer {
 public:
  CompletionAnswer(ApiRequest api_request, const ServedModel& served, ResponseOptions options, Echo echo)
      : ChoicesAnswer(std::move(api_request), served, options,
                      {"cmpl-", "text_completion", "text_completion"}),
        echo_(std::move(echo)),
        offsets_(sequences()) {}

 private:
  // The engine generates at least one token, which max_tokens=0 must drop.
  void trim(Update& update) const override {
    if (!echo_.is_whole_answer || !update.completion) return;
    update = {.completion = {{.finish_reason = FinishReason::kLength, .stats = update.completion->stats}},
              .prompt_tokens = std::move(update.prompt_tokens)};
  }

  std::string_view echo_of(int sequence) const {
    return echo_.texts.empty() ? std::string_view() : echo_.texts[sequence / api_request().n];
  }

  Json choice_of(int sequence, const Update& update) override {
    const bool is_first = !offsets_[sequence];
    Json choice{{"text", std::string(is_first ? echo_of(sequence) : "") + update.text}};
    if (is_first && options_.has_token_ids) choice["prompt_token_ids"] = prompt_of(sequence);
    if (!options_.has_logprobs) offsets_[sequence] = 0;  // else logprobs_of() sets it
    return choice;
  }

  LazyLists logprobs_of(int sequence, const Update& update) override {
    const bool lists_prompt = !offsets_[sequence] && !echo_.texts.empty();
    std::vector<LogprobEntry> all =
        lists_prompt ? list_prompt(sequence, update) : std::vector<LogprobEntry>();
    const std::optional<std::size_t> known = offsets_[sequence];
    std::size_t offset = known ? *known : count_characters(echo_of(sequence));
    for (const ScoredToken& scored : update.tokens) {
      all.push_back({scored.token, &scored, offset});
      offset += count_characters(served_.engine.token_bytes(scored.token));
    }
    offsets_[sequence] = offset;

    LazyLists lists;
    const auto shared = std::make_shared<const std::vector<LogprobEntry>>(std::move(all));
    const auto add = [&](const char* key, auto item_of) {
      lists.add(key, shared->size(),
                [shared, item_of](std::size_t i) { return Json(item_of((*shared)[i])); });
    };
    add("tokens", [this](const LogprobEntry& each) { return logprobs_.name_of(each.token); });
    add("token_logprobs",
        [](const LogprobEntry& each) { return each.scored ? Json(each.scored->logprob) : Json(); });
    add("top_logprobs",
        [this](const LogprobEntry& each) { return each.scored ? logprobs_.table(*each.scored) : Json(); });
    add("text_offset", [](const LogprobEntry& each) { return each.offset; });
    return lists;
  }

  // The echoed text lacks what the tokenizer added: BOS, or a space before the first word.
  std::vector<LogprobEntry> list_prompt(int sequence, const Update& update) const {
    std::vector<LogprobEntry> all{{prompt_of(sequence)[0]}};
    for (const ScoredToken& scored : update.prompt_tokens) all.push_back({scored.token, &scored});
    std::size_t offset = 0;
    for (LogprobEntry& each : all) {
      each.offset = offset;
      std::string bytes = served_.engine.token_bytes(each.token);
      if (offset == 0 && !echo_of(sequence).starts_with(bytes))
        bytes.erase(0, bytes.starts_with(' ') ? 1 : bytes.size());
      offset += count_characters(bytes);
    }
    return all;
  }

  Echo echo_;
  std::vector<std::optional<std::size_t>> offsets_;  // by sequence, in characters
};

// The bytes of a request that are copied for every prompt of a list.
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

std::unique_ptr<Answer> answer_completion(Json body, const ServedModel& served) {
  const Fields fields(body, "");
  ResponseOptions options = ResponseOptions::take_from(body);
  options.has_logprobs = fields.find("logprobs") != nullptr && body["logprobs"] != false;
  const int alternatives = options.has_logprobs ? fields.integer("logprobs").value_or(0) : 0;
  if (alternatives < 0 || alternatives > 20) fields.refuse("logprobs", "from 0 to 20");
  const bool echoes_prompt = fields.flag("echo").value_or(false);
  const bool adds_special_tokens = fields.flag("add_special_tokens").value_or(true);
  Echo echo{.is_whole_answer = echoes_prompt && fields.integer("max_tokens") == 0};
  if (echo.is_whole_answer) body["max_tokens"] = 1;
  if (fields.find("max_tokens") == nullptr && fields.find("n_predict") == nullptr)
    body["max_tokens"] = served.defaults.max_tokens.value_or(kDefaultMaxTokens);
  auto prompts = read_prompts(fields);
  body["prompt"] = "";
  erase_fields(body, {"echo", "add_special_tokens"});

  ApiRequest api_request = read_api_request(std::move(body), served);
  if (prompts.size() * api_request.n > kMaxSequences)
    fail("the prompts times n are {}, and the most is {}; send several requests",
         prompts.size() * api_request.n, kMaxSequences);
  if (prompts.size() > 1 && !api_request.requests[0].images.empty())
    fail("images go with one prompt, and there are {}; send a request for each", prompts.size());
  if ((prompts.size() - 1) * repeated_bytes(api_request.requests[0]) > kMaxRepeatedBytes)
    fail(
        "the prediction, the grammar, the biases and the stops, once for each prompt, are over {} bytes; "
        "send fewer prompts",
        kMaxRepeatedBytes);
  api_request.requests[0].sampling.top_logprobs = alternatives;
  api_request.requests[0].sampling.prompt_logprobs = echoes_prompt && options.has_logprobs;
  api_request.requests.resize(prompts.size(), api_request.requests[0]);
  std::size_t echo_bytes_left = kMaxDetokenizedBytes;
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    const auto* text = std::get_if<std::string>(&prompts[i]);
    if (echoes_prompt)
      echo.texts.push_back(
          text ? *text : served.detokenize(std::get<std::vector<Token>>(prompts[i]), echo_bytes_left));
    if (!adds_special_tokens && text != nullptr) prompts[i] = served.engine.tokenize(prompts[i], false);
    api_request.requests[i].prompt = std::move(prompts[i]);
  }
  return std::make_unique<CompletionAnswer>(std::move(api_request), served, options, std::move(echo));
}

}  // namespace forerun::server
