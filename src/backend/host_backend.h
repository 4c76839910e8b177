#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>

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
  static void loop_over(const Rule& rule, int count) {
    std::visit(
        [count]<class Step>(const Step& step) {
          if constexpr (TeamRule<Step>) {
            SoloTeam team;
            step(team, count);
          } else {
            for (int i = 0; i < count; ++i) step(i);
          }
        },
        rule);
  }

  template <class Team = SoloTeam>
  static void loop_over(const RowRule& rule, int begin, int end, Team team = {}) {
    for (int i = begin; i < end; ++i) std::visit([&](const auto& step) { step(team, i); }, rule);
  }

  static void select_keys_of(const IndexJob& job, int row) {
    SoloTeam team;
    Histogram histogram;
    for (int key = 0; key < job.keys_to_rank(row); ++key) job.scores[row][key] = job.score(row, key);
    keep_best_keys(team, job, row, histogram);
  }

  struct Strip {
    void (*take_step)(const DeltaStep&, float*);
    int size;
    const float* start;
    alignas(64) float values[kWidestDeltaKey * kStripCols];

    void start_from(const float* state) {
      start = state;
      restart();
    }
    void restart() { start != nullptr ? std::copy_n(start, size, values) : std::fill_n(values, size, 0); }
    void store(float* to) const { std::copy_n(values, size, to); }
    void step(const DeltaStep& token) { take_step(token, values); }
    template <class StepOf>
    void steps(int first, int end, StepOf step_of) {
      for (int i = first; i < end; ++i) step(step_of(i));
    }
  };

  static void scan_item(const ScanJob& job, int item, void (*take_step)(const DeltaStep&, float*)) {
    Strip strip;
    strip.take_step = take_step;
    strip.size = job.pass.cache.shape.strip_floats();
    Scan(job, item, strip)();
  }

  // Calls move(from_cell, to_cell) for all runs.
  template <class Move>
  static void for_each_cell_move(const Batch& batch, DeviceSpan<Outcome> outcomes, Move move) {
    for (int i = 0; i < batch.runs.size; ++i) {
      const Run& run = batch.runs[i];
      for_each_move(outcomes[i].path, outcomes[i].count, [&](int node, int depth) {
        const DeviceSpan<int> blocks = batch.blocks[run.slot];
        move(cell_of(blocks, run.cached + node), cell_of(blocks, run.cached + depth));
      });
    }
  }
};

}  // namespace forerun
