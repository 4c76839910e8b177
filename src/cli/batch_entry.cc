#include "cli/batch_entry.h"

#include "base/fail.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "protocol/answer_json.h"
#include "protocol/openai_body.h"
#include "server/memory_watch.h"

namespace forerun::cli {
namespace {

Json completion_json(const Completion& completion) {
  const Stats& stats = completion.stats;
  Json line{{"text", completion.text},
            {"token_ids", completion.token_ids},
            {"logprobs", completion.logprobs},
            {"finish_reason", completion.finish_reason == FinishReason::kStop ? "stop" : "length"},
            {"stats", speculation_json(stats)}};
  line["stats"].update({{"cached_tokens", stats.cached_tokens},
                        {"prefill_seconds", stats.prefill_seconds},
                        {"decode_seconds", stats.decode_seconds}});
  for (const std::vector<Logprob>& alternatives : completion.alternatives) {
    Json& list = line["top_logprobs"].emplace_back();
    for (const auto& [token, logprob] : alternatives)
      list.push_back(Json{{"token_id", token}, {"logprob", logprob}});
  }
  if (std::ranges::count(completion.parts, ReplyPart::Kind::kContent, &ReplyPart::kind) <
      std::ssize(completion.parts))
    line["message"] = message_json(completion, [](int index) { return fmt::format("call_{}", index); });
  return line;
}

// pandas writes a missing cell as NaN. These fields accept any value, so the NaN would reach the prompt.
void refuse_non_finite_text(const Json& body) {
  for (const char* key : {"messages", "input", "tools", "response_format", "chat_template_kwargs"}) {
    if (body.contains(key) && holds_non_finite(body[key]))
      fail("{} holds a NaN or an infinity; fill in the missing value, or leave it out", key);
  }
}

// The custom_id and the url of a line that does not parse as a whole, if they parse by themselves.
Json salvage_labels(const std::string& text) {
  Json labels = Json::object();
  JsonScanner scanner;
  std::size_t start = 1;
  for (std::size_t i = 0; i < text.size() && text[0] == '{'; ++i) {
    if (!scanner.take(text[i]) || !(scanner.depth() == 0 || (scanner.depth() == 1 && text[i] == ',')))
      continue;
    const Json member = try_parse_json("{" + text.substr(start, i - start) + "}");
    if (member.contains("custom_id") || member.contains("url")) labels.update(member);
    if (scanner.depth() == 0) break;
    start = i + 1;
  }
  return labels;
}

}  // namespace

BatchEntry::BatchEntry(const JsonLines::Record& record, const server::ServedModel& served,
                       bool follows_batch_line)
    : line_(record.line), is_batch_(follows_batch_line) {
  bool has_parsed = false;
  try {
    Json line = record.parse("the request");
    has_parsed = true;
    is_batch_ = is_batch_line(line);
    if (line.contains("custom_id")) {
      custom_id_ = line["custom_id"];
      line.erase("custom_id");
    }
    is_batch_ ? read_batch_line(std::move(line), served) : read_plain_body(line, served);
  } catch (const std::exception& error) {
    if (!has_parsed) {
      const Json labels = salvage_labels(record.text);
      custom_id_ = labels.value("custom_id", Json());
      is_batch_ = is_batch_ || is_batch_line(labels);
    }
    refuse(server::ApiError::of(error));
  }
}

void BatchEntry::read_plain_body(const Json& body, const server::ServedModel& served) {
  if (const Task task = served.engine.info().task; task != Task::kGenerate)
    return read_api_body(task == Task::kEmbed ? server::answer_embeddings : server::answer_rerank, body,
                         served);
  refuse_non_finite_text(body);
  plain_.push_back(served.engine.prepare(read_openai_body(body, served.defaults)));
  report_unknown_fields(body, served.notify);
}

void BatchEntry::read_batch_line(Json line, const server::ServedModel& served) {
  static const std::map<std::string, decltype(&server::answer_chat)> routes{
      {"/v1/chat/completions", server::answer_chat},  {"/chat/completions", server::answer_chat},
      {"/v1/completions", server::answer_completion}, {"/v1/responses", server::answer_response},
      {"/v1/embeddings", server::answer_embeddings},  {"/v1/rerank", server::answer_rerank}};
  const Fields fields(line, "");
  if (fields.text("method").value_or("POST") != "POST") fields.refuse("method", "POST");
  const auto route = routes.find(fields.text("url").value_or(""));
  if (route == routes.end())
    fields.refuse("url",
                  "/v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings or /v1/rerank");
  if (!fields.object("body")) fields.refuse("body", "an object");
  read_api_body(route->second, std::move(line["body"]), served);
}

void BatchEntry::read_api_body(decltype(&server::answer_chat) read, Json body,
                               const server::ServedModel& served) {
  refuse_non_finite_text(body);
  server::erase_fields(body, {"model", "stream", "stream_options"});
  answer_ = read(std::move(body), served);
  answer_->prepare({});
  answer_->begin();
}

void BatchEntry::submit(EngineLoop& loop, std::function<void(const Update&)> observe) {
  const auto sink = [this, observe = std::move(observe)](int sequence, Update update) {
    observe(update);
    add(sequence, std::move(update));
  };
  const auto on_error = [this](const std::exception& error) { refuse(server::ApiError::of(error)); };
  try {
    handle_ = loop.submit(answer_ ? answer_->to_submit() : EngineLoop::choices_of(plain_, 1), sink, on_error);
  } catch (const std::bad_alloc& error) {
    on_error(error);
  }
}

void BatchEntry::add(int sequence, Update update) {
  const std::optional<Completion>& completion = update.completion;
  if (completion && completion->finish_reason == FinishReason::kError)
    return refuse(server::ApiError::of(*completion));
  bytes_ += server::bytes_of(update);
  if (answer_) {
    answer_->add(sequence, std::move(update));
    if (!answer_->is_complete()) return;
    std::string body;
    while (!answer_->write_whole(body)) continue;
    is_batch_ ? finish_batch(200, body, nullptr) : finish_plain(Json::parse(body));
  } else if (completion) {
    finish_plain(completion_json(*completion));
    // Formatted directly: building JSON values for a long prompt costs a few percent of a GPU's prefill time.
    output_.insert(output_.rfind('}'),
                   fmt::format(R"(,"prompt_token_ids":[{}])", fmt::join(completion->prompt_token_ids, ",")));
  }
}

// OpenAI puts a request's error in the response's body, and vLLM in `error`. The line has both.
void BatchEntry::refuse(const server::ApiError& api_error) {
  handle_.reset();
  answer_.reset();  // it may hold the memory that the error needs
  error_ = fmt::format("line {}: {}", line_, api_error.what());
  if (!is_batch_) return finish_plain({{"error", error_}, {"line", line_}});
  const Json body = api_error.for_openai();
  const Json& code = body["error"]["code"];
  finish_batch(api_error.reply_to({}).status, dump_json(body),
               {{"code", code.is_null() ? body["error"]["type"] : code}, {"message", error_}});
}

void BatchEntry::finish_plain(const Json& fields) {
  Json line = custom_id_.is_null() ? Json::object() : Json{{"custom_id", custom_id_}};
  line.update(fields);
  output_ = dump_json(line) + '\n';
  plain_.clear();
  answer_.reset();
}

void BatchEntry::finish_batch(int status, std::string_view body, const Json& error) {
  output_ = fmt::format(
      R"({{"id":"{}","custom_id":{},"response":{{"status_code":{},"request_id":"{}","body":{}}},"error":{}}})"
      "\n",
      server::random_id("batch_req_"), dump_json(custom_id_), status, server::random_id("req_"), body,
      dump_json(error));
  answer_.reset();
}

}  // namespace forerun::cli
