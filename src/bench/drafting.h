#pragma once

#include <vector>

#include "bench/bench.h"
#include "bench/prompts.h"
#include "draft/draft_model.h"

namespace forerun {

// Runs each prompt, or a whole batch, plainly and then with each drafter, before it goes on to the next. The
// results are by category, then for all categories together if there are several.
std::vector<DraftingResult> compare_drafters(const Model& model, const DraftModel* neural,
                                             const BenchOptions& options,
                                             const std::vector<BenchPrompt>& prompts,
                                             const std::vector<Token>& eos_tokens);

}  // namespace forerun
