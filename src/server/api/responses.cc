// /v1/responses
#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>

#include "protocol/answer_json.h"
#include "server/api/blocks.h"
#include "server/api/logprobs.h"
#include "server/api/response_settings.h"
#include "server/api/responses_input.h"

namespace forerun::server {
namespace {

// Appends the JSON of `value`, and splices `lists` into its empty "logprobs" lists. They are kept as text,
// since a JSON tree takes 15 times the memory. The search cannot match in a string, where quotes are escaped.
void append_json(std::string& text, const Json& value, std::span<const std::string> lists) {
  constexpr std::string_view kGap = R"("logprobs":[])";
  const std::string json = dump_json(value);
  std::size_t size = text.size() + json.size() + 1;
  for (const std::string& list : lists) size += list.size();
  text.reserve(size);
  std::size_t done = 0;
  for (const std::string& list : lists) {
    const std::size_t gap = json.find(kGap, done);
    if (gap == std::string::npos) break;
    const std::size_t end = gap + kGap.size() - 1;
    text.append(json, done, end - done).append(list);
    done = end;
  }
  text.append(json, done);
}

class ResponseAnswer final : public BlocksAnswer {
 public:
  ResponseAnswer(ApiRequest api_request, const ServedModel& served, std::string settings, ToolOrigins origins,
                 bool has_logprobs)
      : BlocksAnswer(std::move(api_request), served, "resp_", has_logprobs),
        settings_(std::move(settings)),
        origins_(std::move(origins)) {}

  bool write_whole(std::string& body) override {
    append_response(body);
    return true;
  }

 private:
  // The response is joined as text, so that the settings and the output are not copied as JSON trees.
  void append_response(std::string& text) const {
    text += dump_json(response_);
    text.pop_back();  // reopens the object
    text.append(settings_).append(R"(,"output":)");
    append_json(text, output_, logprobs_);
    text += '}';
  }

  void send_event(const std::string& what, const Json& fields, std::span<const std::string> logprobs = {}) {
    if (!api_request().streams) return;
    Json event{{"type", "response." + what}, {"sequence_number", events_++}};
    event.update(fields);
    std::string text;
    append_json(text, event, logprobs);
    send(text, "response." + what);
  }

  void send_response(const std::string& what) {
    if (!api_request().streams) return;
    std::string text =
        fmt::format(R"({{"type":"response.{}","sequence_number":{},"response":)", what, events_++);
    append_response(text);
    send(text += '}', "response." + what);
  }

  // The API has no keep-alive event, but clients ignore a repeated in_progress event.
  void on_silence() override { send_response("in_progress"); }

  void send_item_event(const Block& block, const std::string& what, Json fields,
                       std::span<const std::string> logprobs = {}) {
    fields.update({{"item_id", item()["id"]}, {"output_index", block.index}});
    if (block.kind != Kind::kCall) fields["content_index"] = 0;
    send_event(what, fields, logprobs);
  }

  Json& item() { return output_.back(); }
  bool is_custom() { return item()["type"] == "custom_tool_call"; }

  std::span<const std::string> logprobs_of(const Block& block) const {
    return std::span(logprobs_).last(block.kind == Kind::kContent ? 1 : 0);
  }

  static Json part_of(const Block& block) {
    if (block.kind == Kind::kReasoning) return {{"type", "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"},
            {"text", block.text},
            {"annotations", Json::array()},
            {"logprobs", Json::array()}};
  }

  void on_begin() override {
    response_ = {{"id", id_},
                 {"object", "response"},
                 {"created_at", created_},
                 {"completed_at", nullptr},
                 {"model", api_request().model},
                 {"status", "in_progress"},
                 {"error", nullptr},
                 {"incomplete_details", nullptr},
                 {"usage", nullptr}};
    send_response("created");
    send_response("in_progress");
  }

  Json new_item(const Block& block) const {
    const Json empty = Json::array();
    if (block.kind == Kind::kReasoning)
      return {{"id", random_id("rs_")}, {"type", "reasoning"}, {"summary", empty}, {"content", empty}};
    if (block.kind != Kind::kCall)
      return {{"id", random_id("msg_")}, {"type", "message"}, {"role", "assistant"}, {"content", empty}};
    const ToolOrigin origin =
        origins_.contains(block.name) ? origins_.at(block.name) : ToolOrigin{.name = block.name};
    Json call{{"id", random_id(origin.is_custom ? "ctc_" : "fc_")},
              {"type", origin.is_custom ? "custom_tool_call" : "function_call"},
              {"call_id", block.id.empty() ? random_id("call_") : block.id},
              {"name", origin.name},
              {origin.is_custom ? "input" : "arguments", ""}};
    if (!origin.group.empty()) call["namespace"] = origin.group;
    return call;
  }

  void open(const Block& block) override {
    if (block.kind == Kind::kContent) logprobs_.emplace_back();
    output_.push_back(new_item(block));
    item()["status"] = "in_progress";
    send_event("output_item.added", {{"output_index", block.index}, {"item", item()}});
    if (block.kind != Kind::kCall) send_item_event(block, "content_part.added", {{"part", part_of(block)}});
  }

  void grow(const Block& block, const std::string& text, std::span<const ScoredToken> tokens) override {
    Json logprobs = Json::array();
    for (const ScoredToken& token : tokens) {
      Json entry = LogprobWriter{served_.engine}.entry(token);
      logprobs_.back().append(logprobs_.back().empty() ? "" : ",").append(dump_json(entry));
      if (api_request().streams) logprobs.push_back(std::move(entry));
    }
    if (!api_request().streams) return;
    if (block.kind == Kind::kContent) {
      send_item_event(block, "output_text.delta", {{"delta", text}, {"logprobs", logprobs}});
    } else if (!is_custom()) {
      send_item_event(block,
                      block.kind == Kind::kCall ? "function_call_arguments.delta" : "reasoning_text.delta",
                      {{"delta", text}});
    }
  }

  void close_call(const Block& block) {
    if (!is_custom()) {
      item()["arguments"] = block.text;
      return send_item_event(block, "function_call_arguments.done",
                             {{"name", item()["name"]}, {"arguments", block.text}});
    }
    const Json arguments = try_parse_json(block.text);
    const bool is_wrapped = arguments.contains("input") && arguments["input"].is_string();
    const Json input = item()["input"] = is_wrapped ? arguments["input"] : Json(block.text);
    send_item_event(block, "custom_tool_call_input.delta", {{"delta", input}});
    send_item_event(block, "custom_tool_call_input.done", {{"input", input}});
  }

  void close_text(const Block& block) {
    const Json& part = item()["content"].emplace_back(part_of(block));
    if (!api_request().streams) return;
    Json whole{{"text", block.text}};
    if (block.kind == Kind::kContent) whole["logprobs"] = Json::array();
    send_item_event(block, part["type"].get<std::string>() + ".done", std::move(whole), logprobs_of(block));
    send_item_event(block, "content_part.done", {{"part", part}}, logprobs_of(block));
  }

  void close(const Block& block, bool is_cut) override {
    block.kind == Kind::kCall ? close_call(block) : close_text(block);
    item()["status"] = is_cut ? "incomplete" : "completed";
    if (api_request().streams)
      send_event("output_item.done", {{"output_index", block.index}, {"item", item()}}, logprobs_of(block));
  }

  void end(const Completion& completion) override {
    const auto& [prompt_tokens, tokens, stats] = usage();
    const bool is_cut = completion.finish_reason == FinishReason::kLength;
    if (is_cut) {
      response_["incomplete_details"]["reason"] = "max_output_tokens";
    } else {
      response_["completed_at"] = std::time(nullptr);
    }
    response_["usage"] = {
        {"input_tokens", prompt_tokens},
        {"input_tokens_details", {{"cached_tokens", stats.cached_tokens}, {"cache_write_tokens", 0}}},
        {"output_tokens", tokens},
        {"output_tokens_details", {{"reasoning_tokens", stats.reasoning_tokens}}},
        {"total_tokens", prompt_tokens + tokens}};
    response_["speculation"] = speculation_json(stats);
    finish(is_cut ? "incomplete" : "completed");
  }

  void on_abort(const ApiError& api_error) override {
    close_last(true);
    response_["error"] = {{"code", "server_error"}, {"message", api_error.what()}};
    finish("failed");
  }

  void finish(const char* status) {
    response_["status"] = status;
    send_response(status);
  }

  std::string settings_;  // JSON members, each after a comma
  ToolOrigins origins_;
  Json response_;  // without the settings and the output
  Json output_ = Json::array();
  std::vector<std::string> logprobs_;  // for each message in the output: its entries, with commas
  int events_ = 0;
};

}  // namespace

std::unique_ptr<Answer> answer_response(Json body, const ServedModel& served) {
  const Fields fields(body, "");
  if (fields.count("n", 1) != 1) fields.refuse("n", "absent on this route");
  const Json included = body.value("include", Json());
  const bool has_logprobs = std::ranges::count(included, Json("message.output_text.logprobs")) > 0;
  std::string settings = echoed_settings(fields);
  ToolOrigins origins;
  ApiRequest api_request =
      read_api_request(chat_of_response(std::move(body), served.notify, origins), served);
  settings += echoed_sampling(api_request.requests[0].sampling);
  return std::make_unique<ResponseAnswer>(std::move(api_request), served, std::move(settings),
                                          std::move(origins), has_logprobs);
}

}  // namespace forerun::server
