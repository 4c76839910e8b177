#pragma once

#include <vector>

#include "draft/draft_model.h"
#include "load/model_text.h"

namespace forerun {

struct Acceptance {
  std::vector<double> by_depth;  // the share of rounds that accepted at least 1, 2, ... drafts
  double tokens_per_round() const;
};

// Measures greedy acceptance on a few built-in prompts: of `neural`'s chains, or else of lookup's trees.
Acceptance measure_acceptance(const Model& model, const DraftModel* neural, const ModelText& text);

}  // namespace forerun
