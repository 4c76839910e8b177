#pragma once

#include <vector>

#include "forerun/request.h"
#include "schedule/plan.h"

namespace forerun {

std::uint64_t fresh_seed();

// Refuses sampling parameters that are invalid for every model.
void check_sampling(const SamplingParams& params);

// A request ends at max_tokens or at `max_length`, whichever comes first.
TokenizedRequest make_tokenized_request(std::vector<Token> prompt, const SamplingParams& params,
                                        int vocabulary, int max_length);

// Bans `tokens`, which must be sorted, whatever the request's logit_bias says.
void suppress_tokens(TokenizedRequest& request, const std::vector<Token>& tokens);

}  // namespace forerun
