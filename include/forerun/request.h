#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "forerun/token.h"

namespace forerun {

// The names and meanings are OpenAI's and vLLM's. Bias applies first, then the penalties, temperature, top-k,
// top-p and min-p.
struct SamplingParams {
  std::optional<int> max_tokens;      // unset: up to the end of the context
  std::optional<std::uint64_t> seed;  // unset: a new one for each request
  float temperature = 1;              // 0 is greedy
  int top_k = 0;                      // 0 or -1 keeps all
  float top_p = 1;
  float min_p = 0;
  float presence_penalty = 0;    // on tokens of the output
  float frequency_penalty = 0;   // on tokens of the output
  float repetition_penalty = 1;  // on tokens of the prompt and the output
  std::map<Token, float> logit_bias;
  std::vector<std::string> stop;
  bool ignore_eos = false;
};

// A conversation, for the model's chat template.
struct Chat {
  std::string messages_json;          // as OpenAI's `messages`
  std::string variables_json = "{}";  // more of the template's variables, such as `tools`
};

// A static draft tree, as TensorRT-LLM's eagle_choices: each node by the ranks of the guesses that lead to
// it.
using TreeChoices = std::vector<std::vector<int>>;

struct Request {
  std::variant<std::string, std::vector<Token>, Chat> prompt;
  SamplingParams sampling;
  TreeChoices tree;                 // empty for the engine's
  std::optional<int> draft_tokens;  // the most drafts in a round, up to 63; 0 turns speculation off
};

using RequestId = std::int64_t;

enum class FinishReason { kStop, kLength, kError };

// A request has rounds + accepted tokens: each round gives the accepted drafts and one token more. The round
// that ends the prompt counts too.
struct Stats {
  int rounds = 0;
  int drafted = 0;
  int accepted = 0;
  double prefill_seconds = 0;          // from the request's first round to its first token
  double decode_seconds = 0;           // from there to its last token
  std::vector<int> accepted_by_depth;  // entry d: the rounds that accepted more than d drafts
  // `drafted` counts the drafts that were verified, and this also those that were not worth a row.
  int proposed = 0;
  std::vector<int> drafted_by_depth;  // entry d: the rounds that had such a draft deeper than d
  std::vector<int> proposed_by_depth;
  int cached_tokens = 0;  // of the prompt, that the prefix cache had
};

struct Completion {
  std::string text;  // without special tokens and without the stop string
  std::vector<Token> prompt_token_ids;
  std::vector<Token> token_ids;  // up to and with the token that ended the request
  std::vector<float> logprobs;   // the model's own, before bias, penalties, temperature and filters
  FinishReason finish_reason = FinishReason::kStop;
  std::string error;  // with kError
  Stats stats;
};

// What one round added to one request. The texts of all updates join to the completion's.
struct Update {
  RequestId id = 0;
  std::string text;
  std::size_t drafted_bytes = 0;         // so much of the text came with accepted drafts
  std::optional<Completion> completion;  // in a request's last update
};

}  // namespace forerun
