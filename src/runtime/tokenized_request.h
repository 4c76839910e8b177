#pragma once

#include <vector>

#include "forerun/error.h"
#include "forerun/request.h"
#include "schedule/plan.h"

namespace forerun {

std::uint64_t fresh_seed();

// Refuses values that are wrong for any model.
void check_sampling(const SamplingParams& params);

// A request ends at max_tokens or at `max_length`, whichever comes first.
TokenizedRequest make_tokenized_request(std::vector<Token> prompt, const SamplingParams& params,
                                        int vocabulary, int max_length);

// No logit_bias can bring these back. `tokens` is sorted.
void suppress_tokens(TokenizedRequest& job, const std::vector<Token>& tokens);

}  // namespace forerun
