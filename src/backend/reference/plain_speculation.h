#pragma once

#include "ops/speculate/draft_top_k.h"
#include "ops/speculate/logprobs.h"
#include "ops/speculate/lookup.h"
#include "ops/speculate/sample.h"
#include "ops/speculate/trim_trees.h"

// Reference versions of the drafting and sampling ops, which simply sort.
namespace forerun::reference {

void lookup(const LookupOp& op);
void draft_top_k(const DraftTopKOp& op);
void trim_trees(const TrimTreesOp& op);
void sample_tokens(const SampleOp& op);
void compute_logprobs(const LogprobsOp& op);

}  // namespace forerun::reference
