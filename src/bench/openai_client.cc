#include "bench/openai_client.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/stopwatch.h"
#include "bench/event_stream.h"
#include "io/fields.h"

namespace forerun {
namespace {

constexpr std::chrono::seconds kListingTimeout{5};
constexpr std::chrono::seconds kLongestSilence{600};  // a request may wait in a full server's queue

bool is_control_byte(char c) { return static_cast<unsigned char>(c) < ' ' || c == '\x7F'; }

// The message in an error's body, in any of the usual shapes, as one short line.
std::string server_message(std::string_view body) {
  constexpr std::size_t kLongest = 300;
  const Json json = Json::parse(body, nullptr, false);
  const Json* inner = &json;
  for (const char* key : {"error", "message", "detail"}) {
    if (inner->contains(key)) inner = &(*inner)[key];
  }
  std::string message = inner->is_string() ? inner->get<std::string>() : std::string(body);
  std::ranges::replace_if(message, is_control_byte, ' ');
  if (message.size() <= kLongest) return message;
  std::size_t end = kLongest;
  while (end > 0 && (message[end] & 0xC0) == 0x80) --end;  // do not cut inside a UTF-8 character
  return message.substr(0, end) + "...";
}

void require_success(const HttpReply& reply) {
  if (reply.status >= 300) {
    const std::string detail =
        reply.redirect.empty() ? server_message(reply.error_body) : "moved to " + reply.redirect;
    fail("status {}{}{}{}", reply.status, detail.empty() ? "" : ": ", detail,
         reply.status == 401 ? " (check --api-key or OPENAI_API_KEY)" : "");
  }
  if (!reply.failure.empty())
    fail("{}: {}", reply.status == 0 ? "no reply" : "the stream was cut", reply.failure);
}

// Builds an answer from its events. Its clock starts at construction.
class AnswerReader {
 public:
  void take(std::string_view type, std::string_view data) {
    const double now = clock_.seconds();
    began_ = true;
    done_ = done_ || data == "[DONE]";
    if (done_) return;
    const Json chunk = type == "error" ? Json() : parse_json(data, "an event");
    const Fields fields(chunk, "an event's ");
    if (type == "error" || fields.find("error") != nullptr) fail("an error event: {}", server_message(data));
    if (const Json* choices = fields.find("choices")) {
      for (const Json& choice : *choices) take_choice(Fields(choice, "a choice's "), now);
    }
    if (const std::optional<Fields> usage = fields.object("usage")) take_usage(*usage);
  }

  StreamedAnswer finish() {
    if (!began_) fail("the reply holds no server-sent events; the server must support stream");
    // Some servers leave out [DONE].
    if (!done_ && !(finished_ && counted_)) fail("the stream was cut: it ended before [DONE]");
    if (!counted_) {
      fail(
          "the stream has no usage, and chunks do not tell the number of tokens; the server must support "
          "stream_options.include_usage");
    }
    return std::move(answer_);
  }

 private:
  void take_choice(const Fields& choice, double now) {
    const std::optional<Fields> delta = choice.object("delta");
    const std::string text = (delta ? delta->text("content") : choice.text("text")).value_or("");
    bool has_output = !text.empty();
    for (const char* key : {"reasoning_content", "reasoning", "tool_calls", "function_call", "refusal"}) {
      const Json* value = delta && !has_output ? delta->find(key) : nullptr;
      if (value == nullptr) continue;
      has_output = value->is_string() ? !value->get_ref<const std::string&>().empty() : !value->empty();
    }
    const bool finishes = choice.find("finish_reason") != nullptr;
    if (choice.integer("index").value_or(0) == 0) answer_.text += text;
    if (has_output) answer_.chunk_times.push_back(now);
    if (has_output || finishes) answer_.end_time = now;
    finished_ = finished_ || finishes;
  }

  void take_usage(const Fields& usage) {
    const std::optional<int> tokens = usage.integer("completion_tokens");
    if (!tokens) return;
    counted_ = true;
    answer_.output_tokens = *tokens;
    answer_.prompt_tokens = usage.integer("prompt_tokens").value_or(0);
    if (const std::optional<Fields> details = usage.object("prompt_tokens_details"))
      answer_.cached_tokens = details->integer("cached_tokens");
  }

  Stopwatch clock_;
  StreamedAnswer answer_;
  bool began_ = false;
  bool finished_ = false;
  bool counted_ = false;
  bool done_ = false;
};

}  // namespace

OpenAiClient::OpenAiClient(std::string url, const std::string& api_key)
    : url_(std::move(url)), headers_{"Content-Type: application/json"} {
  if (!url_.starts_with("http://") && !url_.starts_with("https://"))
    fail("--url is {}, but must start with http:// or https://", url_);
  url_.erase(url_.find_last_not_of('/') + 1);
  if (url_.ends_with("/v1") && !url_.ends_with("://v1")) url_.resize(url_.size() - 3);
  if (std::ranges::any_of(api_key, is_control_byte))
    fail("the API key holds a line break or another control character; check --api-key or OPENAI_API_KEY");
  if (!api_key.empty()) headers_.push_back("Authorization: Bearer " + api_key);
}

std::string OpenAiClient::choose_model(const std::string& wanted) {
  std::string body;
  const HttpReply reply = http_.send({url_ + "/v1/models", headers_, kListingTimeout,
                                      [&](const HttpReply&, std::string_view piece) { body += piece; }});
  if (reply.status == 0) fail("cannot reach {}: {}; start the server, or correct --url", url_, reply.failure);
  if (!wanted.empty()) return wanted;
  try {
    require_success(reply);
    const Json listing = parse_json(body, "the reply");
    const Json* models = Fields(listing, "").find("data");
    const bool has_any = models != nullptr && models->is_array() && !models->empty();
    const std::optional<std::string> id = has_any ? Fields(models->front(), "").text("id") : std::nullopt;
    if (!id) fail("it lists none");
    return *id;
  } catch (const Error& error) {
    fail("{}/v1/models gives no model: {}; correct --url, or give MODEL", url_, error.what());
  }
}

StreamedAnswer OpenAiClient::stream(const char* path, std::string body) {
  EventStream events;
  AnswerReader reader;
  const auto sink = [&](const HttpReply&, std::string_view piece) {
    events.feed(piece, [&](std::string_view type, std::string_view data) { reader.take(type, data); });
  };
  require_success(http_.send({url_ + path, headers_, kLongestSilence, sink, std::move(body)}));
  return reader.finish();
}

}  // namespace forerun
