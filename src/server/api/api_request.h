#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "base/notices.h"
#include "forerun/engine.h"
#include "io/fields.h"

namespace forerun::server {

constexpr int kMaxChoices = 128;     // n
constexpr int kMaxSequences = 2048;  // prompts times n

constexpr std::size_t kMostDetokenizedBytes = 32 << 20;

// The model as clients see it. Threads may share one.
struct Served {
  const Engine& engine;
  std::vector<std::string> names;
  bool checks_names;  // else any name means this model
  SamplingParams defaults;
  Notify notify;  // tells each notice once

  // Refuses a name that is not the model's. Returns the one to answer with.
  std::string name_for(const std::optional<std::string>& asked) const;
  // Takes the text's size from `bytes_left`, and refuses more: a short list of ids can stand for a huge text.
  std::string detokenize(const std::vector<Token>& tokens, std::size_t& bytes_left) const;
};

// What a call wants generated.
struct ApiRequest {
  std::string model;
  std::vector<Request> requests;
  int n = 1;
  bool streams = false;
};

// The object in a call's body.
Json parse_body(std::string text);

// Takes out fields that the caller has dealt with.
void erase_fields(Json& body, std::initializer_list<const char*> keys);

// From the body of a chat or text completion, with one request.
ApiRequest read_api_request(Json body, const Served& served);

}  // namespace forerun::server
