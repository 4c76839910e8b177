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
  std::vector<std::string> stop;  // not applied to reasoning; empty strings are ignored
  bool ignore_eos = false;
  int min_tokens = 0;  // until this many tokens, nothing but the length stops the output
  std::vector<Token> stop_token_ids;
  bool include_stop_str_in_output = false;
  bool skip_special_tokens = true;
  int top_logprobs = 0;          // the likeliest tokens to report at each position, up to 20
  bool prompt_logprobs = false;  // such a prompt does not use the prefix cache
};

// A conversation, for the model's chat template.
struct Chat {
  std::string messages_json;          // as OpenAI's `messages`
  std::string variables_json = "{}";  // more of the template's variables, such as `tools`
  bool requires_tool_call = false;
  std::string required_tool;  // if not empty, the answer is one call of this tool
  bool parallel_tool_calls = true;
  bool continue_final_message = false;
};

// What the answer must match, after any reasoning.
struct Grammar {
  enum class Kind { kJsonSchema, kRegex, kEbnf };

  Kind kind = Kind::kJsonSchema;
  std::string text;
  bool is_strict = false;  // an unenforceable part is an error rather than a notice
};

// A static draft tree, as TensorRT-LLM's eagle_choices: each node is the path of top-k ranks leading to it.
using TreeChoices = std::vector<std::vector<int>>;

// The options of an embedding or reranking request. Its prompt must be a text or token ids.
struct PoolingParams {
  std::optional<std::string> query;  // a reranker scores the prompt as a document for this query
  std::string instruction;           // for a reranker that takes one; empty for its default
  std::optional<int> dimensions;     // keeps the first values of an embedding, before it is normalised
  // Cuts a longer input to this many tokens, or with -1 to the model's limit. If unset, such an input is an
  // error.
  std::optional<int> truncate_to;
};

struct Request {
  std::variant<std::string, std::vector<Token>, Chat> prompt;
  SamplingParams sampling;
  TreeChoices tree;                 // empty to use EngineOptions::tree
  std::optional<int> draft_tokens;  // the most drafts in a round, up to 63; 0 turns speculation off
  std::optional<Grammar> grammar;
  std::string prediction;  // text that the answer is expected to follow in large parts; lookup drafts from it
  std::string cache_salt;  // requests with different salts share no cached prefix
  std::optional<PoolingParams> pooling;  // asks for Completion::pooled, in place of generated tokens
  // The bytes of JPEG, PNG, WebP or GIF files, or links that EngineOptions allows. A raw prompt needs an
  // image token for each. A chat needs a part {"type": "image"} for each, unless it holds its images as URLs.
  std::vector<std::string> images;
};

using RequestId = std::int64_t;

enum class FinishReason { kStop, kLength, kError };

// A request's output has `rounds + accepted` tokens: each round gives its accepted drafts and one more token.
// The round that ends prefill counts too.
struct Stats {
  int rounds = 0;
  int drafted = 0;
  int accepted = 0;
  double prefill_seconds = 0;          // from the request's first round to its first token
  double decode_seconds = 0;           // from there to its last token
  std::vector<int> accepted_by_depth;  // entry d: the rounds that accepted more than d drafts
  // `drafted` counts the drafts that were verified. `proposed` also counts those trimmed before verification.
  int proposed = 0;
  std::vector<int> drafted_by_depth;  // entry d: the rounds that verified a draft deeper than d
  std::vector<int> proposed_by_depth;
  int cached_tokens = 0;  // prompt tokens found in the prefix cache
  int reasoning_tokens = 0;
};

struct Logprob {
  Token token = 0;
  float logprob = 0;
};

struct ScoredToken {
  Token token = 0;
  float logprob = 0;
  std::vector<Logprob> alternatives;  // top_logprobs of them, likeliest first
};

// A piece of a parsed answer. A kCall part holds a tool's name, and kArguments parts with its JSON follow.
struct ReplyPart {
  enum class Kind { kContent, kReasoning, kCall, kArguments };

  Kind kind = Kind::kContent;
  std::string text;

  bool operator==(const ReplyPart&) const = default;
};

struct Completion {
  std::string text;  // without special tokens and without the stop string
  std::vector<Token> prompt_token_ids;
  std::vector<Token> token_ids;  // up to and with the token that ended the request
  std::vector<float> logprobs;   // the model's own, before bias, penalties, temperature and filters
  FinishReason finish_reason = FinishReason::kStop;
  std::string error;  // with kError
  Stats stats;
  std::vector<std::vector<Logprob>> alternatives;  // for each token, with top_logprobs
  std::vector<ReplyPart> parts;
  std::variant<std::monostate, std::string, Token> stopped_by;  // the stop string or stop token
  bool blames_request = false;                                  // the request caused the error
  bool ends_inside_call = false;
  bool is_out_of_memory = false;  // the error is a lack of memory
  // An id for each tool call in `parts`, if the chat template needs ids of a certain form. Otherwise empty.
  std::vector<std::string> call_ids;
  std::vector<float> pooled;  // the embedding, or a reranker's one score
};

// What one round added to one request. The texts of all updates join to the completion's.
struct Update {
  RequestId id = 0;
  std::string text;
  std::size_t drafted_bytes = 0;         // leading bytes of `text` from accepted drafts
  std::optional<Completion> completion;  // in a request's last update
  std::vector<ScoredToken> tokens;       // all but the last were drafted
  int drafted = 0;                       // as in Stats
  std::vector<ReplyPart> parts;          // `text` parsed, less what may be the start of a marker
  // With prompt_logprobs, in a request's first update: the prompt from its second token on.
  std::vector<ScoredToken> prompt_tokens;
  std::size_t drafted_part_bytes = 0;  // like drafted_bytes, for the texts of `parts`
  // For each of `parts` that is content, the tokens that spell it, as indexes in Completion::token_ids. Text
  // that was held back has tokens of earlier updates. A token counts once, where its content begins.
  std::vector<std::vector<int>> part_tokens;
  std::vector<std::string> call_ids;  // as in Completion
};

}  // namespace forerun
