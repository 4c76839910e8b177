#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include "backend/backend.h"

namespace forerun {

// Memory and copies for the back ends that compute on the host, where an op is done when it returns.
class HostBackend : public Backend {
 public:
  std::size_t free_memory() const override { return free_host_memory(); }
  std::size_t total_memory() const override { return total_host_memory(); }
  Memory allocate(std::size_t bytes) override { return allocate_host(bytes, Pages::kSmall); }
  Memory allocate_download_target(std::size_t bytes) override { return allocate(bytes); }

  void upload(void* device, const void* host, std::size_t bytes) override {
    std::copy_n(static_cast<const char*>(host), bytes, static_cast<char*>(device));
  }
  void download(void* target, const void* device, std::size_t bytes) override {
    upload(target, device, bytes);
  }

  std::unique_ptr<Fence> make_fence() override {
    struct Passed : Fence {
      void record() override {}
      void wait() override {}
    };
    return std::make_unique<Passed>();
  }

 protected:
  // Runs the items from `begin` to `end` of a portable op.
  template <PortableOp T, class Team>
  static void run_items(const T& op, int begin, int end, Team team) {
    if constexpr (PerThreadOp<T>) {
      for (int item = begin; item < end; ++item) op(item);
    } else if constexpr (PerTeamOp<T>) {
      for (int item = begin; item < end; ++item) op(team, item);
    } else if constexpr (interop::ScansVocabulary<T>) {
      SampleWorkspace work;
      for (int item = begin; item < end; ++item) op(team, item, work);
    } else {
      std::vector<int> scratch(interop::scratch_words_of(op));
      interop::run_items(team, op, begin, end, {scratch.data(), static_cast<int>(scratch.size())});
    }
  }

  static void indexer_top_k_at(const IndexerTopKOp& op, int row) {
    SoloTeam team;
    Histogram histogram;
    for (int key = 0; key < op.keys_to_rank(row); ++key) op.scores[row][key] = op.score(row, key);
    keep_best_keys(team, op, row, histogram);
  }

  static void for_each_cell_move(const MoveKvOp& op, auto move) {
    for (int i = 0; i < op.batch.runs.size; ++i)
      op.shard.for_each_cell_move(op.batch, op.batch.runs[i], op.outcomes[i], move);
  }
};

}  // namespace forerun
