#pragma once

#include <functional>

#include "comm/ranks.h"

// Expert parallelism: dispatches rows to the ranks that hold their experts, and combines the results. A rank
// returns one sum for a row, added in the order of its routing, and those sums are added in the order of the
// ranks. So all four exchanges (all-gather, all-to-all, low-latency and fused) give the same bits.
namespace forerun {

struct DispatchBuffers {
  DispatchBuffers() = default;
  DispatchBuffers(Arena& arena, DType activations, const RankLayout& layout, int max_rows, int hidden,
                  int top_k);

  // Each matrix has a slab of rows for each rank. A slab has room for every row, so no routing overflows it.
  Matrix sent;
  Matrix received;
  Matrix served;
  Matrix returned;
  DeviceTable<int> row_indices;
  DeviceSpan<int> counts;
};

// One MoE layer's work in one forward pass.
struct DispatchPass {
  Backend& backend;
  Ranks& ranks;
  const DispatchBuffers& buffers;
  const AllReduceScratch& all_reduce;
  Routing routing;
  ExpertFormat format;
  Matrix normed;    // no rows in an idle replica
  Matrix residual;  // the results are added to it
  bool is_split;    // context parallelism has split the batch
  // Runs the router on `count` of the batch's rows, from `first` on.
  std::function<DeviceTable<ExpertChoice>(int first, int count)> route;
  // Fills `out` with what this rank's experts add to each row of `in`.
  std::function<void(Matrix in, ChoiceRows choices, Matrix out)> run_experts;
};

void dispatch_and_combine(const DispatchPass& pass);

}  // namespace forerun
