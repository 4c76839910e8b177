#pragma once

#include "ops/speculate/draft_top_k.h"
#include "ops/speculate/lookup.h"
#include "ops/speculate/sample.h"
#include "ops/speculate/logprobs.h"
#include "ops/speculate/trim_trees.h"

// The twins of the steps that teams run, by sorting.
namespace forerun::reference {

void lookup(const LookupJob& job);
void guess(const GuessJob& job);
void trim(const TrimJob& job);
void pick(const PickJob& job);
void score(const ScoreJob& job);

}  // namespace forerun::reference
