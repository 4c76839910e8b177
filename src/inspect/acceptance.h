#pragma once

#include <vector>

#include "draft/draft_model.h"
#include "load/model_text.h"

namespace forerun {

struct Acceptance {
  std::vector<double> by_depth;  // the share of rounds that accepted at least 1, 2, ... drafts
  double tokens_per_round() const;
};

// Measures acceptance on a few built-in prompts, greedily: with chains from `neural`, or else with lookup's
// trees.
Acceptance measure_acceptance(const Model& model, const DraftModel* neural, const ModelText& text);

}  // namespace forerun
