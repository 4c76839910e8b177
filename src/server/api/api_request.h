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

constexpr std::size_t kMaxDetokenizedBytes = 32 << 20;

// The model as clients see it. Threads may share one.
struct ServedModel {
  const Engine& engine;
  std::vector<std::string> names;
  bool checks_names;  // else any name means this model
  SamplingParams defaults;
  Notify notify;  // reports each distinct notice once

  // Refuses a name that is not the model's. Returns the one to answer with.
  std::string name_for(const std::optional<std::string>& asked) const;
  // Subtracts the text's size from `bytes_left`, and refuses to exceed it: a few ids can make a huge text.
  std::string detokenize(const std::vector<Token>& tokens, std::size_t& bytes_left) const;
};

// What an HTTP request asks the engine to generate.
struct ApiRequest {
  std::string model;
  std::vector<Request> requests;
  int n = 1;
  bool streams = false;
};

// Parses an HTTP body, which must be a JSON object.
Json parse_body(std::string text);

// Removes fields that the caller has handled.
void erase_fields(Json& body, std::initializer_list<const char*> keys);

// Reads the body of a chat or text completion that has one prompt.
ApiRequest read_api_request(Json body, const ServedModel& served);

}  // namespace forerun::server
