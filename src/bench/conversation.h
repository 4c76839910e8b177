#pragma once

#include <array>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/fail.h"
#include "bench/prompts.h"
#include "bench/serving.h"
#include "io/fields.h"

namespace forerun {

// The body of a client's next request, which grows with each answer.
class Conversation {
 public:
  // `line` is from a prompts file. `extra` is --extra-body, which overrides other fields.
  Conversation(const Json& line, const ServingOptions& options, const Json& extra)
      : questions_(read_turns(line)), body_(sampling_fields(options)) {
    if (!line.is_object())
      fail("the request is {}, but must be an object with messages, prompt or turns", quote(line));
    if (questions_.empty()) {
      take_body(line, options.turns);
    } else {
      body_["messages"] = Json::array({message("user", questions_.front())});
      questions_.erase(questions_.begin());
    }
    body_["stream_options"] = {{"include_usage", true}};
    body_.merge_patch(extra);
    if (body_.contains("max_completion_tokens") && !extra.contains("max_tokens")) body_.erase("max_tokens");
    body_["stream"] = true;
  }

  const char* path() const { return is_chat() ? "/v1/chat/completions" : "/v1/completions"; }
  std::string body() const { return dump_json(body_); }
  void set_model(const std::string& name) { body_["model"] = name; }

  // Adds the answer and the next question.
  void next_turn(const std::string& answer) {
    const std::string question = asked_ < questions_.size()
                                     ? questions_[asked_]
                                     : kFollowUps[(asked_ - questions_.size()) % kFollowUps.size()];
    ++asked_;
    if (is_chat()) {
      body_["messages"].push_back(message("assistant", answer));
      body_["messages"].push_back(message("user", question));
    } else {
      body_["prompt"].get_ref<std::string&>() += answer + "\n\n" + question + "\n\n";
    }
  }

 private:
  // Follow-up questions that suit any topic, and ask for long answers that do not copy the previous one.
  static constexpr std::array kFollowUps{
      "Explain the most important part of that in more detail.",
      "Give a concrete example, and go through it step by step.",
      "What are the most common mistakes here, and how does one avoid them?",
      "Describe a different approach, and compare the two.",
      "How would you explain all this to a child of ten?",
      "What would an expert criticise in your answers so far?",
      "Suggest three related questions, and answer one of them."};

  static Json message(const char* role, const std::string& content) {
    return {{"role", role}, {"content", content}};
  }

  static Json sampling_fields(const ServingOptions& options) {
    // Widened to a double, 0.7 would be sent as 0.699999988079071.
    const auto decimal = [](float value) { return Json::parse(fmt::format("{}", value)); };
    const SamplingParams& params = options.sampling;
    Json fields{{"temperature", decimal(params.temperature)}, {"top_p", decimal(params.top_p)}};
    if (params.max_tokens) fields["max_tokens"] = *params.max_tokens;
    if (params.seed) fields["seed"] = static_cast<std::int64_t>(*params.seed);
    if (options.sends_top_k) fields["top_k"] = params.top_k;
    if (options.sends_min_p) fields["min_p"] = decimal(params.min_p);
    return fields;
  }

  // Checks only the fields that next_turn() needs. The server validates the rest.
  void take_body(const Json& line, int turns) {
    const Fields fields(line, "");
    const Json* messages = fields.find("messages");
    const Json* prompt = fields.find("prompt");
    if ((messages == nullptr) == (prompt == nullptr))
      fail("a request needs either messages or prompt, and not both");
    if (messages != nullptr && !messages->is_array()) fields.refuse("messages", "a list");
    if (prompt != nullptr && turns > 1 && !prompt->is_string())
      fields.refuse("prompt", "a string, for --turns to add to it");
    for (const auto& [key, value] : line.items()) {
      if (key != "category" && !value.is_null()) body_[key] = value;
    }
  }

  bool is_chat() const { return body_.contains("messages"); }

  std::vector<std::string> questions_;  // after the first
  std::size_t asked_ = 0;
  Json body_;
};

}  // namespace forerun
