#include "draft/draft_model.h"

namespace forerun {

// A queued back end runs every level whatever it holds. The others stop when no node is likely enough to pay
// for another pass over the drafter's weights, and so may go deeper.
DraftProfile stepwise_profile(const Model& target, const ModelConfig& layers, std::size_t bytes) {
  constexpr int kMaxDepth = 8;
  const bool runs_ahead = target.backend().traits().runs_ahead();
  const auto step = static_cast<double>(target.step_bytes());
  return {.max_depth = kMaxDepth,
          .usual_depth = runs_ahead ? 5 : kMaxDepth,
          .usual_expand_chance = runs_ahead ? 0 : 0.25F,
          .level = static_cast<double>(bytes) / step,
          .keys = layers.token_bytes() / step};
}

}  // namespace forerun
