// /v1/messages
#include <nlohmann/json.hpp>

#include "protocol/answer_json.h"
#include "server/api/blocks.h"
#include "server/api/messages_input.h"

namespace forerun::server {
namespace {

class MessageAnswer final : public BlocksAnswer {
 public:
  MessageAnswer(ApiRequest api_request, const ServedModel& served)
      : BlocksAnswer(std::move(api_request), served, "msg_") {}

  bool write_whole(std::string& body) override {
    body += dump_json(message_);
    return true;
  }

 private:
  void send_event(const char* type, const Json& fields = Json::object()) {
    if (!api_request().streams) return;
    Json event{{"type", type}};
    event.update(fields);
    send(dump_json(event), type);
  }

  // In Anthropic's API, input_tokens excludes cached tokens.
  Json usage_json() const {
    const auto& [prompt_tokens, tokens, stats] = usage();
    return {{"input_tokens", prompt_tokens - stats.cached_tokens},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", stats.cached_tokens},
            {"output_tokens", tokens}};
  }

  void on_begin() override {
    message_ = {{"id", id_},
                {"type", "message"},
                {"role", "assistant"},
                {"model", api_request().model},
                {"content", Json::array()},
                {"stop_reason", nullptr},
                {"stop_sequence", nullptr},
                {"usage", usage_json()}};
    send_event("message_start", {{"message", message_}});
  }

  void open(const Block& block) override {
    Json& content = message_["content"].emplace_back();
    if (block.kind == Kind::kCall) {
      content = {{"type", "tool_use"},
                 {"id", block.id.empty() ? random_id("toolu_") : block.id},
                 {"name", block.name},
                 {"input", Json::object()}};
    } else if (block.kind == Kind::kReasoning) {
      content = {{"type", "thinking"}, {"thinking", ""}, {"signature", ""}};
    } else {
      content = {{"type", "text"}, {"text", ""}};
    }
    send_event("content_block_start", {{"index", block.index}, {"content_block", content}});
  }

  void grow(const Block& block, const std::string& text, std::span<const ScoredToken> /*tokens*/) override {
    const auto [type, key] = block.kind == Kind::kCall        ? std::pair("input_json_delta", "partial_json")
                             : block.kind == Kind::kReasoning ? std::pair("thinking_delta", "thinking")
                                                              : std::pair("text_delta", "text");
    send_event("content_block_delta", {{"index", block.index}, {"delta", {{"type", type}, {key, text}}}});
  }

  void close(const Block& block, bool /*is_cut*/) override {
    Json& content = message_["content"].back();
    if (block.kind != Kind::kCall) {
      content[block.kind == Kind::kReasoning ? "thinking" : "text"] = block.text;
    } else if (Json input = try_parse_json(block.text); input.is_object()) {
      content["input"] = std::move(input);
    } else {
      content["partial_json"] = block.text;  // `input` can only be an object
    }
    send_event("content_block_stop", {{"index", block.index}});
  }

  void end(const Completion& completion) override {
    const auto* stop = std::get_if<std::string>(&completion.stopped_by);
    const char* reason = completion.finish_reason == FinishReason::kLength ? "max_tokens"
                         : stop != nullptr                                 ? "stop_sequence"
                         : ends_with_calls(completion)                     ? "tool_use"
                                                                           : "end_turn";
    const Json delta{{"stop_reason", reason}, {"stop_sequence", stop != nullptr ? Json(*stop) : Json()}};
    Json counts{{"usage", usage_json()}, {"speculation", speculation_json(usage().stats)}};
    message_.update(delta);
    message_.update(counts);
    counts["delta"] = delta;
    send_event("message_delta", counts);
    send_event("message_stop");
  }

  void on_silence() override { send_event("ping"); }

  void on_abort(const ApiError& api_error) override { send(dump_json(api_error.for_anthropic()), "error"); }

  Json message_;
};

}  // namespace

std::unique_ptr<Answer> answer_message(Json body, const ServedModel& served) {
  const Fields fields(body, "");
  if (fields.count("n", 1) != 1) fields.refuse("n", "absent on this route");
  return std::make_unique<MessageAnswer>(
      read_api_request(chat_of_message(std::move(body), served.notify), served), served);
}

}  // namespace forerun::server
