#pragma once

#include <memory>
#include <vector>

#include "backend/cpu/panels.h"

namespace forerun::cpu {

// A weight's LoRA, as the CPU's kernels read it.
class LoraPanels {
 public:
  LoraPanels(const WeightSource& source, const Panels& base, const Kernels& kernels, ThreadPool& pool);

  int rank() const { return rank_; }
  // The columns of A x that an ExpandTask may read. Those from rank() on must hold zeros.
  int shrunk_stride() const { return shrunk_stride_; }

  // The task for kShrinkRanks rows of A from `first_rank` on. `in` and `shrunk` hold only `group`'s rows.
  ShrinkTask shrink_task(int group, int first_rank, Matrix in, Matrix shrunk) const;
  ExpandTask expand_task(int group, Matrix shrunk) const;

  // Applies the adapter to one output's weights.
  void adapt_row(int output, float* row) const;

 private:
  int rank_;
  int inputs_;
  int padded_inputs_;
  int panel_cols_;
  int shrunk_stride_;
  std::vector<Bf16> a_;
  std::unique_ptr<Panels> b_;
  std::vector<int> first_ranks_;  // of each panel of b_
  std::vector<float> gains_;      // in the panels' order, or empty
};

}  // namespace forerun::cpu
