#include "server/api/choices.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "protocol/answer_json.h"

namespace forerun::server {
namespace {

// Cuts the JSON of a choice, or of a chunk with one, where its logprobs go. Returns the text after them.
std::string cut_at_logprobs(std::string& json) {
  constexpr std::string_view kKey = R"("logprobs":)";  // within a string, its quotes would be escaped
  const std::size_t value = json.find(kKey) + kKey.size();
  std::string rest = json.substr(value + std::string_view("null").size());
  json.resize(value);
  return rest;
}

}  // namespace

ResponseOptions ResponseOptions::take_from(Json& body) {
  const Fields fields(body, "");
  ResponseOptions options{.has_token_ids = fields.flag("return_token_ids").value_or(false),
                          .names_tokens_by_id = fields.flag("return_tokens_as_token_ids").value_or(false)};
  if (const std::optional<Fields> stream = fields.object("stream_options")) {
    options.ends_with_usage = stream->flag("include_usage").value_or(false);
    options.always_has_usage = stream->flag("continuous_usage_stats").value_or(false);
    options.shows_rounds = stream->flag("include_rounds").value_or(false);
  }
  erase_fields(body, {"return_token_ids", "return_tokens_as_token_ids"});
  return options;
}

ChoicesAnswer::ChoicesAnswer(ApiRequest api_request, const ServedModel& served, ResponseOptions options,
                             Names names)
    : Answer(std::move(api_request), served, names.id_prefix),
      options_(options),
      logprobs_{served.engine, options.names_tokens_by_id},
      names_(names),
      gathered_(sequences()),
      prompt_tokens_(this->api_request().requests.size()) {}

const char* ChoicesAnswer::finish_reason(const Completion& completion) const {
  return completion.finish_reason == FinishReason::kLength ? "length" : "stop";
}

Json ChoicesAnswer::envelope(Json choices) const {
  return {{"id", id_},
          {"object", api_request().streams ? names_.chunk : names_.whole},
          {"created", created_},
          {"model", api_request().model},
          {"choices", std::move(choices)}};
}

Json ChoicesAnswer::usage_json() const {
  const auto& [prompt_tokens, tokens, stats] = usage();
  return {{"prompt_tokens", prompt_tokens},
          {"completion_tokens", tokens},
          {"total_tokens", prompt_tokens + tokens},
          {"prompt_tokens_details", {{"cached_tokens", stats.cached_tokens}}},
          {"completion_tokens_details", {{"reasoning_tokens", stats.reasoning_tokens}}}};
}

Json ChoicesAnswer::full_choice(int sequence, const Update& update) {
  Json choice{{"index", sequence}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
  if (options_.has_token_ids) {
    Json& ids = choice["token_ids"] = Json::array();
    for (const ScoredToken& scored : update.tokens) ids.push_back(scored.token);
  }
  if (const std::optional<Completion>& completion = update.completion) {
    choice["finish_reason"] = finish_reason(*completion);
    Json& stop = choice["stop_reason"];
    if (const auto* text = std::get_if<std::string>(&completion->stopped_by)) stop = *text;
    if (const auto* token = std::get_if<Token>(&completion->stopped_by)) stop = *token;
  }
  choice.update(choice_of(sequence, update));
  return choice;
}

void ChoicesAnswer::gather(int sequence, Update update) {
  Update& all = gathered_[sequence];
  if (!update.prompt_tokens.empty())
    prompt_tokens_[sequence / api_request().n] = std::move(update.prompt_tokens);
  if (options_.has_logprobs || options_.has_token_ids)
    std::ranges::move(update.tokens, std::back_inserter(all.tokens));
  if (!update.completion) return;
  all.text = std::move(update.completion->text);
  all.completion = std::move(update.completion);
  all.completion->alternatives = {};  // the tokens have them too
}

void ChoicesAnswer::on_update(int sequence, Update update) {
  if (!api_request().streams) return gather(sequence, std::move(update));
  Json chunk = envelope(Json::array({full_choice(sequence, update)}));
  if (options_.shows_rounds) {
    chunk["round"] = {{"drafted", update.drafted},
                      {"accepted", std::max(std::ssize(update.tokens) - 1, 0L)},
                      {"last_text", update.text.substr(update.drafted_bytes)}};
  }
  if (options_.ends_with_usage) chunk["usage"] = options_.always_has_usage ? usage_json() : Json();
  if (is_complete()) chunk["speculation"] = speculation_json(usage().stats);
  std::string text = dump_json(chunk);
  if (options_.has_logprobs) {
    const std::string rest = cut_at_logprobs(text);
    logprobs_of(sequence, update).write(text, SIZE_MAX);
    text += rest;
  }
  send(text);
  if (!is_complete()) return;
  if (options_.ends_with_usage) {
    chunk = envelope(Json::array());
    chunk.update({{"usage", usage_json()}, {"speculation", speculation_json(usage().stats)}});
    send(dump_json(chunk));
  }
  send("[DONE]");
}

void ChoicesAnswer::on_abort(const ApiError& api_error) {
  send(dump_json(api_error.for_openai()));
  send("[DONE]");
}

void ChoicesAnswer::begin_choice(std::string& body) {
  if (written_ == 0) {
    body += dump_json(envelope(Json::array()));
    body.resize(body.size() - std::string_view("]}").size());
  } else {
    body += ',';
  }
  Update& all = gathered_[written_];
  all.prompt_tokens.swap(prompt_tokens_[written_ / api_request().n]);
  std::string text = dump_json(full_choice(written_, all));
  choice_end_ = options_.has_logprobs ? cut_at_logprobs(text) : "";
  if (options_.has_logprobs) unwritten_ = logprobs_of(written_, all);
  body += text;
}

bool ChoicesAnswer::write_whole(std::string& body) {
  constexpr std::size_t kItemsAtOnce = 128;
  if (!choice_end_) begin_choice(body);
  if (options_.has_logprobs && !unwritten_.write(body, kItemsAtOnce)) return false;
  body += std::exchange(choice_end_, {}).value_or("");
  prompt_tokens_[written_ / api_request().n] = std::exchange(gathered_[written_], {}).prompt_tokens;
  if (++written_ < sequences()) return false;
  Json rest{{"usage", usage_json()}, {"speculation", speculation_json(usage().stats)}};
  add_own_fields(rest);
  body.append("],").append(dump_json(rest), 1);
  return true;
}

}  // namespace forerun::server
