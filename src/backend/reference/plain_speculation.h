#pragma once

#include "ops/speculate/draft_top_k.h"
#include "ops/speculate/logprobs.h"
#include "ops/speculate/lookup.h"
#include "ops/speculate/sample.h"
#include "ops/speculate/trim_trees.h"

// Reference versions of the drafting and sampling ops, which simply sort.
namespace forerun::reference {

void run(const LookupOp& op);
void run(const DraftTopKOp& op);
void run(const TrimTreesOp& op);
void run(const SampleOp& op);
void run(const LogprobsOp& op);

}  // namespace forerun::reference
