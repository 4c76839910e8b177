#include "runtime/tokenized_request.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "base/fail.h"
#include "ops/speculate/logprobs.h"
#include "text/utf8.h"

namespace forerun {
namespace {

void require(bool holds, const char* name, auto value, const char* wanted) {
  if (!holds) fail("{} is {}, but must be {}", name, value, wanted);
}

}  // namespace

std::uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>()(entropy);
}

// Each test is written so that NaN fails it.
void check_sampling(const SamplingParams& params) {
  require(params.max_tokens.value_or(1) >= 1, "max_tokens", params.max_tokens.value_or(1), "at least 1");
  require(params.temperature >= 0 && std::isfinite(params.temperature), "temperature", params.temperature,
          "0 or more");
  require(params.top_k >= -1, "top_k", params.top_k, "at least 1, or 0 for all tokens");
  require(params.top_p >= 0 && params.top_p <= 1, "top_p", params.top_p, "from 0 to 1");
  require(params.min_p >= 0 && params.min_p <= 1, "min_p", params.min_p, "from 0 to 1");
  require(std::abs(params.presence_penalty) <= 2, "presence_penalty", params.presence_penalty,
          "from -2 to 2");
  require(std::abs(params.frequency_penalty) <= 2, "frequency_penalty", params.frequency_penalty,
          "from -2 to 2");
  require(params.repetition_penalty >= 1e-6F && params.repetition_penalty <= 1e6F, "repetition_penalty",
          params.repetition_penalty, "above 0 (from 1e-6 to 1e6), with 1 for none");
  if (params.logit_bias.size() > kMaxBiases)
    fail("logit_bias has {} entries; the most is {}", params.logit_bias.size(), kMaxBiases);
  for (const auto& [token, bias] : params.logit_bias)
    require(std::abs(bias) <= 100, "a value of logit_bias", bias, "from -100 to 100");
  require(params.min_tokens >= 0 && params.min_tokens <= params.max_tokens.value_or(params.min_tokens),
          "min_tokens", params.min_tokens, "from 0 to max_tokens");
  require(params.top_logprobs >= 0 && params.top_logprobs <= kMaxAlternatives, "top_logprobs",
          params.top_logprobs, "from 0 to 20");
  if (params.stop_token_ids.size() > kMaxStopTokens)
    fail("stop_token_ids has {} entries; the most is {}", params.stop_token_ids.size(), kMaxStopTokens);
  for (const std::string& stop : params.stop) {
    if (!is_valid_utf8(stop)) fail("a stop string is not UTF-8; leave it out");
  }
}

TokenizedRequest make_tokenized_request(std::vector<Token> prompt, const SamplingParams& params,
                                        int vocabulary, int max_length) {
  check_sampling(params);
  if (std::ssize(prompt) >= max_length) {
    throw OptionError<PromptTooLong>(
        option_text("the prompt is too long: it has {} tokens, and the context holds {} with the answer; "
                    "shorten it, or raise --max-model-len if the model allows",
                    prompt.size(), max_length));
  }
  const auto length = static_cast<int>(prompt.size());
  TokenizedRequest request{
      .tokens = std::move(prompt),
      .prompt_length = length,
      .max_length = length + std::min(params.max_tokens.value_or(max_length), max_length - length),
      .sampling = {.seed = params.seed ? *params.seed : fresh_seed(),
                   .temperature = params.temperature,
                   .top_k = std::max(params.top_k, 0),
                   .top_p = params.top_p,
                   .min_p = params.min_p,
                   .presence_penalty = params.presence_penalty,
                   .frequency_penalty = params.frequency_penalty,
                   .repetition_penalty = params.repetition_penalty,
                   .bias_count = static_cast<int>(params.logit_bias.size()),
                   .ignore_eos = params.ignore_eos,
                   .min_length = length + std::min(params.min_tokens, max_length),
                   .stop_count = static_cast<int>(params.stop_token_ids.size()),
                   .alternatives = std::min(params.top_logprobs, vocabulary)},
      .stop_tokens = params.stop_token_ids,
      .scores_prompt = params.prompt_logprobs};
  for (const auto& [token, bias] : params.logit_bias) {
    if (token < 0 || token >= vocabulary)
      fail("logit_bias has the token id {}, but the model's ids are 0 to {}", token, vocabulary - 1);
    request.biases.push_back({token, bias});
  }
  return request;
}

void suppress_tokens(TokenizedRequest& request, const std::vector<Token>& tokens) {
  std::erase_if(request.biases,
                [&](TokenBias bias) { return std::ranges::binary_search(tokens, bias.token); });
  for (const Token token : tokens) request.biases.push_back({token, -INFINITY});
  request.sampling.bias_count = static_cast<int>(request.biases.size());
}

}  // namespace forerun
