#pragma once

#include <span>
#include <vector>

#include "backend/cpu/panels.h"
#include "ops/layer/dense.h"

namespace forerun::cpu {

// Runs a matmul on the thread pool, as one parallel loop over the panels of all groups that have rows.
class MatmulRunner {
 public:
  MatmulRunner(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  // `skipped` may name groups whose rows are left as they are.
  void multiply(const MatmulOp& op, std::span<const bool> skipped = {});

 private:
  void round_inputs(const Panels& panels, Matrix in);
  void shrink(const LoraPanels& lora, Matrix in);

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<MatmulTask> tasks_;
  std::vector<int> first_rows_;  // of each task
  std::vector<int> groups_;      // the weight group of each task
  std::vector<ShrinkTask> shrink_tasks_;
  std::vector<float> shrunk_;       // room for a LoRA's A x
  std::vector<ByteGroup> rounded_;  // the input of a quantised matmul
};

}  // namespace forerun::cpu
