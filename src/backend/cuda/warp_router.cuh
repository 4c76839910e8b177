#pragma once

#include "backend/cuda/teams.cuh"
#include "ops/layer/moe.h"

namespace forerun::cuda {

// RouterTopKOp for one row in one warp, for up to 32 * Own experts without expert groups. The scores stay in
// registers. Lane k gets the row's choice k.
template <int Own>
class WarpRouter {
 public:
  // Reads only weights, so it may run before wait_for_earlier_kernels().
  __device__ explicit WarpRouter(const RouterTopKOp& op) : op_(op) {
#pragma unroll
    for (int i = 0; i < Own; ++i) bias_[i] = op.bias != nullptr ? op.bias[expert_at(i)] : 0;
  }

  // Returns the lane's expert, or -1.
  __device__ int choose(int row, Row info) {
    const Routing& routing = op_.routing;
    score(op_.logits.row<float>(row));
    const int expert =
        routing.is_hashed() ? routing.hashed_expert(info.token, min(lane(), routing.top_k - 1)) : top_k();
    return info.run < 0 || lane() >= op_.choices.width ? -1
           : lane() < routing.top_k                    ? expert
                                                       : routing.experts;
  }

  // The weight of what choose() has returned for `row`.
  __device__ float weight(int row, int expert) const {
    const Routing& routing = op_.routing;
    const float shared_weight = routing.shared_weight(op_.logits.row<float>(row));
    const float own = score_of(expert);
    float chosen = 0;
#pragma unroll 1
    for (int k = 0; k < routing.top_k; ++k) chosen += __shfl_sync(kWholeWarp, own, k);
    const float weight = routing.weight_of(own, chosen, [&](int other) { return score_of(other); });
    return lane() < routing.top_k ? weight : shared_weight;
  }

 private:
  // Past the last expert, lanes repeat it.
  __device__ int expert_at(int i) const { return min(i * kWarp + lane(), op_.routing.experts - 1); }

  __device__ void score(const float* logits) {
    float top = -INFINITY;
#pragma unroll
    for (int i = 0; i < Own; ++i) scores_[i] = logits[expert_at(i)], top = fmaxf(top, scores_[i]);
    top = value_of(WarpTeam::max(argmax_key(top, 0)));
    const auto score_all = [&](Routing kind) {
#pragma unroll
      for (float& value : scores_) value = kind.score_of(value, top);
    };
    op_.routing.scoring == Scoring::kSoftmax   ? score_all({})
    : op_.routing.scoring == Scoring::kSigmoid ? score_all({.scoring = Scoring::kSigmoid})
                                               : score_all({.scoring = Scoring::kSqrtSoftplus});
  }

  __device__ float score_of(int expert) const {
    float found = 0;
#pragma unroll
    for (int i = 0; i < Own; ++i) {
      const float other = __shfl_sync(kWholeWarp, scores_[i], expert);
      if (expert >= i * kWarp) found = other;
    }
    return found;
  }

  __device__ int top_k() const {
    std::uint32_t keys[Own];
#pragma unroll
    for (int i = 0; i < Own; ++i)
      keys[i] = i * kWarp + lane() < op_.routing.experts ? RouterTopKOp::key_of(scores_[i] + bias_[i]) : 0;
    int expert = 0;
#pragma unroll 1
    for (int k = 0; k < op_.routing.top_k; ++k) {
      std::uint32_t best = 0;
#pragma unroll
      for (const std::uint32_t key : keys) best = max(best, key);
      best = __reduce_max_sync(kWholeWarp, best);
      int winner = Own * kWarp;
#pragma unroll
      for (int i = Own - 1; i >= 0; --i) winner = keys[i] == best ? i * kWarp + lane() : winner;
      winner = __reduce_min_sync(kWholeWarp, winner);
#pragma unroll
      for (int i = 0; i < Own; ++i) keys[i] = winner == i * kWarp + lane() ? 0 : keys[i];
      if (lane() == k) expert = winner;
    }
    return expert;
  }

  const RouterTopKOp& op_;
  float bias_[Own];
  float scores_[Own];
};

}  // namespace forerun::cuda
