#pragma once

#include <functional>
#include <string>
#include <vector>

#include "forerun/engine.h"
#include "io/files.h"

namespace forerun::server {

// Writes tokens and their log-probabilities as OpenAI does.
struct LogprobWriter {
  const Engine& engine;
  bool names_by_id = false;

  // A token's text. A partial character is written "bytes:\xe2\x9c", and a token without text "token_id:7".
  std::string name_of(Token token) const;
  // An object with token, logprob, bytes and top_logprobs.
  Json entry(const ScoredToken& token) const;
  // An object that maps the token and its alternatives to their log-probabilities.
  Json table(const ScoredToken& token) const;
};

// A JSON object of lists that is written an item at a time. As a tree, the log-probabilities of a long text
// would take gigabytes.
class LazyLists {
 public:
  void add(const char* key, std::size_t size, std::function<Json(std::size_t)> item_at);
  // Appends up to `most_items`, and returns whether the object is complete.
  bool write(std::string& text, std::size_t most_items);

 private:
  struct List {
    const char* key;
    std::size_t size;
    std::function<Json(std::size_t)> item_at;
  };

  std::vector<List> lists_;
  std::size_t list_ = 0;
  std::size_t item_ = 0;
};

}  // namespace forerun::server
