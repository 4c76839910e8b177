#pragma once

#include "server/api/answer.h"
#include "server/api/logprobs.h"

namespace forerun::server {

// What a chat or text completion reports besides its text.
struct ResponseOptions {
  bool has_logprobs = false;
  bool has_token_ids = false;
  bool names_tokens_by_id = false;
  bool ends_with_usage = false;
  bool always_has_usage = false;
  bool shows_rounds = false;

  // Reads these settings and removes their fields from the body, except `logprobs`.
  static ResponseOptions take_from(Json& body);
};

// The base of chat and text completions: a list of choices, sent whole or in chunks.
class ChoicesAnswer : public Answer {
 public:
  struct Names {
    const char* id_prefix;
    const char* whole;
    const char* chunk;
  };

  ChoicesAnswer(ApiRequest api_request, const ServedModel& served, ResponseOptions options, Names names);
  bool write_whole(std::string& body) override;

 protected:
  // A choice's API-specific fields. Without a stream, one update holds the whole sequence.
  virtual Json choice_of(int sequence, const Update& update) = 0;
  // Called after choice_of() if the request asks for log-probabilities. The result may refer to `update`.
  virtual LazyLists logprobs_of(int sequence, const Update& update) = 0;
  virtual const char* finish_reason(const Completion& completion) const;
  virtual void add_own_fields(Json& /*answer*/) const {}
  Json envelope(Json choices) const;
  Json usage_json() const;

  const ResponseOptions options_;
  const LogprobWriter logprobs_;

 private:
  void on_update(int sequence, Update update) override;
  void on_abort(const ApiError& api_error) override;
  void gather(int sequence, Update update);
  Json full_choice(int sequence, const Update& update);
  void begin_choice(std::string& body);

  Names names_;
  std::vector<Update> gathered_;
  std::vector<std::vector<ScoredToken>> prompt_tokens_;  // by prompt; its choices share them
  int written_ = 0;                                      // the choices written so far
  // The rest of the choice that write_whole() is writing: its log-probabilities, and the text after them.
  LazyLists unwritten_;
  std::optional<std::string> choice_end_;
};

}  // namespace forerun::server
