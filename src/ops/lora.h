#pragma once

#include <functional>
#include <vector>

#include "base/bf16.h"

// A LoRA is not merged into its weight W: y = gains * (W x + B (A x)) + bias. The sum is taken in fp32, so an
// adapter keeps its effect however small it is next to W, and W keeps its format.
namespace forerun {

struct WeightSource;

// The adapter of some consecutive outputs of a weight, such as the queries of a fused QKV.
struct LoraTerm {
  int outputs = 0;
  int inputs = 0;
  int rank = 0;
  std::vector<Bf16> a;       // [rank][inputs]
  std::vector<Bf16> b;       // [outputs][rank], with the adapter's scale
  std::vector<float> gains;  // DoRA's factor for each output, or empty
  int first_output = 0;      // counted through all groups of the weight

  // Output i of the result is output `source_of(i)` of this term.
  LoraTerm with_outputs(int count, const std::function<int(int)>& source_of) const;
  LoraTerm with_inputs(int first, int count) const;
};

// All LoRA terms of a weight, stacked into one A and one B per group. Each term has its own columns of B.
struct StackedLora {
  // `rank` and `inputs` are padded with zeros to multiples of these.
  static constexpr int kRankUnit = 16;
  static constexpr int kInputUnit = 64;

  explicit StackedLora(const WeightSource& source);
  static int rank_of(const WeightSource& source);

  int rank;
  int inputs;
  std::vector<Bf16> a;       // [groups][rank][inputs]
  std::vector<Bf16> b;       // [groups][outputs][rank]
  std::vector<float> gains;  // [groups][outputs], or empty
};

}  // namespace forerun
