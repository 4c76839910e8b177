#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine_loop.h"
#include "server/api/api_error.h"
#include "server/api/api_request.h"

namespace forerun::server {

// Token counts over all of a request's sequences. A prompt counts once, however many choices it has.
struct Usage {
  std::int64_t prompt_tokens = 0;
  std::int64_t tokens = 0;
  Stats stats;  // of the sequences that have ended
};

// Formats the answer to one HTTP request for one API. Sequence `i` is choice `i % n` of prompt `i / n`.
class Answer {
 public:
  Answer(ApiRequest api_request, const ServedModel& served, const char* id_prefix);
  virtual ~Answer() = default;

  const ApiRequest& api_request() const { return api_request_; }
  int sequences() const { return static_cast<int>(api_request_.requests.size()) * api_request_.n; }
  bool is_complete() const { return ended_ == sequences(); }
  // Whether it holds on to the tokens of its updates until the end.
  virtual bool keeps_tokens() const { return !api_request_.streams; }
  const std::vector<PreparedRequest>& prepared() const { return prepared_; }
  std::vector<EngineLoop::Sequence> to_submit() const {
    return EngineLoop::choices_of(prepared_, api_request_.n);
  }

  // Salts the prompts, so that requests with different API keys never share a cached prefix.
  void scope_cache(const std::string& key);
  // Checks and tokenizes the requests, which may be slow.
  void prepare(const std::stop_token& stop);
  // The next four return server-sent events, or nothing if the request does not stream.
  std::string begin();
  std::string add(int sequence, Update update);
  std::string abort(const ApiError& api_error);
  std::string keep_alive();
  // For a complete, non-streamed answer: appends the next piece of its body. Returns true after the last.
  virtual bool write_whole(std::string& body) = 0;

 protected:
  virtual void trim(Update& /*update*/) const {}
  virtual void on_begin() {}
  // The update is already in usage() and is_complete().
  virtual void on_update(int sequence, Update update) = 0;
  virtual void on_abort(const ApiError& api_error) = 0;
  // Sends the API's own keep-alive event, if it has one: some clients time out despite SSE comments.
  virtual void on_silence() {}

  void send(std::string_view data, std::string_view event = "");
  const Usage& usage() const { return usage_; }
  const std::vector<Token>& prompt_of(int sequence) const {
    return prepared_[sequence / api_request_.n].prompt_token_ids();
  }

  const ServedModel& served_;
  const std::string id_;
  const std::int64_t created_;

 private:
  ApiRequest api_request_;
  std::vector<PreparedRequest> prepared_;
  Usage usage_;
  int ended_ = 0;
  std::string events_;
};

// `prefix` and 24 random hex digits.
std::string random_id(std::string_view prefix);

// Each parses the body of one route.
std::unique_ptr<Answer> answer_chat(Json body, const ServedModel& served);
std::unique_ptr<Answer> answer_completion(Json body, const ServedModel& served);
std::unique_ptr<Answer> answer_response(Json body, const ServedModel& served);
std::unique_ptr<Answer> answer_message(Json body, const ServedModel& served);
std::unique_ptr<Answer> answer_embeddings(Json body, const ServedModel& served);
std::unique_ptr<Answer> answer_rerank(Json body, const ServedModel& served);

}  // namespace forerun::server
