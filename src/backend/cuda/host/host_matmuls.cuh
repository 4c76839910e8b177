#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "backend/cuda/host/cpu_worker.cuh"
#include "backend/cuda/host/weight_streamer.cuh"
#include "ops/layer/dense.h"

namespace forerun::cuda {

// Packs and multiplies the weights whose placement is not Placement::kDevice.
class HostMatmuls final : public HostWeights {
 public:
  // Leaves one core to the thread that drives the GPU, since a preempted worker would stall every matmul.
  HostMatmuls(Stream& stream, int threads) : stream_(stream), threads_(threads > 2 ? threads - 1 : threads) {}

  std::string arithmetic() const override;
  std::size_t packed_bytes(const WeightSource& source) const override;
  std::size_t staging_bytes(const WeightSource& source) const override;
  bool is_pinned() const override { return std::ranges::all_of(streamable_, &HostWeight::is_pinned); }
  void resize_cache(std::size_t bytes) override;
  void refresh_cache() override;
  CacheCounts cache_counts() const override { return worker_ ? worker_->counts() : CacheCounts{}; }

  std::unique_ptr<Weight> pack(const WeightSource& source);
  void multiply(const MatmulOp& op);
  std::size_t scratch_bytes() const { return streamer_ ? streamer_->bytes() : 0; }

  // A graph's jobs for the CPU are counted at its capture, and announced at each replay.
  void begin_capture() { captured_jobs_ = 0; }
  int end_capture();
  void expect_jobs(int jobs);

 private:
  static bool can_run_on_device(const WeightSource& source);

  Stream& stream_;
  int threads_;
  // These start with the first weight.
  std::unique_ptr<ThreadPool> pool_;
  std::unique_ptr<CpuWorker> worker_;
  std::unique_ptr<WeightStreamer> streamer_;

  std::vector<HostWeight*> streamable_;  // in the order of packing, which is that of the layers
  std::size_t next_refreshed_ = 0;
  std::optional<int> captured_jobs_;
};

}  // namespace forerun::cuda
