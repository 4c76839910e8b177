// /v1/chat/completions
#include <nlohmann/json.hpp>

#include "protocol/answer_json.h"
#include "server/api/choices.h"

namespace forerun::server {
namespace {

class ChatAnswer final : public ChoicesAnswer {
 public:
  ChatAnswer(ApiRequest api_request, const ServedModel& served, ResponseOptions options)
      : ChoicesAnswer(std::move(api_request), served, options,
                      {"chatcmpl-", "chat.completion", "chat.completion.chunk"}),
        calls_(sequences()) {}

 private:
  void add_own_fields(Json& answer) const override {
    if (options_.has_token_ids) answer["prompt_token_ids"] = prompt_of(0);
  }

  void on_begin() override {
    for (int sequence = 0; api_request().streams && sequence < sequences(); ++sequence) {
      const Json delta{{"role", "assistant"}, {"content", ""}};
      const Json choice{
          {"index", sequence}, {"logprobs", nullptr}, {"finish_reason", nullptr}, {"delta", delta}};
      Json chunk = envelope(Json::array({choice}));
      if (options_.ends_with_usage) chunk["usage"] = options_.always_has_usage ? usage_json() : Json();
      if (sequence == 0) add_own_fields(chunk);
      send(dump_json(chunk));
    }
  }

  const char* finish_reason(const Completion& completion) const override {
    return ends_with_calls(completion) ? "tool_calls" : ChoicesAnswer::finish_reason(completion);
  }

  Json choice_of(int sequence, const Update& update) override {
    Json choice;
    if (api_request().streams) {
      choice["delta"] = delta_of(update, calls_[sequence]);
    } else if (update.completion) {
      choice["message"] = message_json(*update.completion, [](int) { return random_id("call_"); });
    }
    return choice;
  }

  LazyLists logprobs_of(int /*sequence*/, const Update& update) override {
    LazyLists lists;
    lists.add("content", update.tokens.size(),
              [this, &update](std::size_t i) { return logprobs_.entry(update.tokens[i]); });
    return lists;
  }

  static Json delta_of(const Update& update, int& calls) {
    auto id = update.call_ids.begin();
    Json delta = Json::object();
    for (const auto& [kind, text] : update.parts) {
      if (kind == ReplyPart::Kind::kCall) {
        delta["tool_calls"].push_back(Json{{"index", calls++}});
        delta["tool_calls"].back().update(
            tool_call_json(id != update.call_ids.end() ? *id++ : random_id("call_"), text, ""));
      } else if (kind == ReplyPart::Kind::kArguments) {
        if (!delta.contains("tool_calls")) delta["tool_calls"].push_back(Json{{"index", calls - 1}});
        delta["tool_calls"].back()["function"]["arguments"] = text;
      } else {
        add_text(delta, kind, text);
      }
    }
    return delta;
  }

  std::vector<int> calls_;  // tool calls so far, by sequence
};

}  // namespace

std::unique_ptr<Answer> answer_chat(Json body, const ServedModel& served) {
  const Fields fields(body, "");
  if (fields.find("messages") == nullptr) fields.refuse("messages", "a list with at least one message");
  for (const Fields& tool : fields.objects("tools")) {
    const std::optional<Fields> function = tool.object("function");
    if (!function) tool.refuse("function", "an object, since only functions can be called");
    function->required_text("name");
  }
  ResponseOptions options = ResponseOptions::take_from(body);
  options.has_logprobs = fields.flag("logprobs").value_or(false);
  if (!options.has_logprobs && fields.integer("top_logprobs").value_or(0) > 0)
    fields.refuse("logprobs", "true with top_logprobs");
  return std::make_unique<ChatAnswer>(read_api_request(std::move(body), served), served, options);
}

}  // namespace forerun::server
