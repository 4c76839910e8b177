#pragma once

#include <span>
#include <string>

#include "forerun/engine.h"
#include "io/files.h"

namespace forerun::server {

// Writes tokens and their log-probabilities as OpenAI does.
struct LogprobWriter {
  const Engine& engine;
  bool names_by_id = false;

  // One that is not whole characters is "bytes:\xe2\x9c", and one without text "token_id:7".
  std::string name_of(Token token) const;
  // For each token: token, logprob, bytes and top_logprobs.
  Json entries(std::span<const ScoredToken> tokens) const;
  // From the names of the token and its alternatives to their log-probabilities.
  Json table(const ScoredToken& token) const;
};

}  // namespace forerun::server
