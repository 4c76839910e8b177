#pragma once

#include <vector>

#include "backend/cpu/kernels.h"
#include "base/thread_pool.h"
#include "ops/layer/attention.h"

namespace forerun::cpu {

// Cuts GQA into tasks for the threads. A task's queries belong to one sequence and one KV head, and share one
// pass over the KV cache.
class AttentionRunner {
 public:
  AttentionRunner(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  std::size_t scratch_bytes(Heads heads) const;
  void attend(const AttentionOp& op);

 private:
  // Queries count through a KV head's group of query heads, and then through the batch's rows.
  struct Queries {
    int first;
    int count;
  };

  void plan(const AttentionOp& op);
  void run(const AttentionOp& op, Queries queries, int kv_head, int thread) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<Queries> parts_;  // each is a task for every KV head
};

}  // namespace forerun::cpu
