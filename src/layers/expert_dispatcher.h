#pragma once

#include <functional>

#include "comm/ranks.h"

// Brings rows to the ranks that hold their experts, and the results back. A rank returns one sum for a row,
// in the order of the routing, and these are added in the order of the ranks. So the four ways give the same
// bits.
namespace forerun {

struct ExchangeMemory {
  ExchangeMemory() = default;
  ExchangeMemory(Arena& arena, DType activations, const RankLayout& layout, int max_rows, int hidden,
                 int top_k);

  // A slab for each rank. Each has room for every row, so no routing overflows it.
  Matrix sent;
  Matrix received;
  Matrix served;
  Matrix returned;
  DeviceTable<int> spots;
  DeviceSpan<int> counts;
};

// One layer's experts, as an exchange uses them.
struct ExpertService {
  Routing routing;
  ExpertFormat format;
  // Returns the choices of so many of the batch's rows, from `first` on.
  std::function<DeviceTable<ExpertChoice>(int first, int count)> choose;
  // Fills `out` with what this rank's experts add to each row of `in`.
  std::function<void(Matrix in, ChoiceRows choices, Matrix out)> serve;
};

struct ExchangeJob {
  Backend& ops;
  Ranks& ranks;
  const ExchangeMemory& memory;
  const AllReduceScratch& sums;
  ExpertService experts;
  Matrix normed;  // no rows in an idle replica
  Matrix stream;  // to add to
  bool is_split;  // as in Batch
};

void exchange_with_experts(const ExchangeJob& job);

}  // namespace forerun
