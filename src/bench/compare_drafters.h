#pragma once

#include <vector>

#include "bench/bench.h"
#include "bench/prompts.h"
#include "draft/draft_model.h"

namespace forerun {

// Runs each prompt, or a whole batch, without speculation and with each drafter. Returns the results by
// category, and then the totals if there are several categories.
std::vector<DraftingResult> compare_drafters(const Model& model, const DraftModel* neural,
                                             const BenchOptions& options,
                                             const std::vector<BenchPrompt>& prompts,
                                             const std::vector<Token>& eos_tokens);

}  // namespace forerun
