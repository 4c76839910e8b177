#include "draft/draft_model.h"

namespace forerun {

// A back end that runs ahead drafts every level, even an empty one. The others stop when no node is likely
// enough to pay for another pass over the drafter's weights, and so may go deeper.
DraftProfile autoregressive_profile(const Model& target, const LayerStats& layers, std::size_t bytes) {
  constexpr int kMaxDepth = 8;
  const bool runs_ahead = target.backend().traits().runs_ahead();
  const auto step = target.step_cost();
  return {.max_depth = kMaxDepth,
          .usual_depth = runs_ahead ? 5 : kMaxDepth,
          .usual_expand_chance = runs_ahead ? 0 : 0.25F,
          .level = static_cast<double>(bytes) / step,
          .keys = layers.token_bytes() / step};
}

std::unique_ptr<Linear> make_fusion(const Builder& b, const std::string& module, int outputs, int states,
                                    int width) {
  return std::make_unique<Linear>(
      b.uncounted(), module, outputs, states * width,
      LinearOptions{.stays_bf16 = true, .input_parts = std::vector(states, width)});
}

}  // namespace forerun
