#include "backend/cuda/host/host_matmuls.cuh"

#include <algorithm>
#include <utility>

#include "backend/cpu/dispatch.h"
#include "backend/quantize.h"
#include "base/option_error.h"

namespace forerun::cuda {

std::string HostMatmuls::arithmetic() const { return cpu::chosen_kernels().name; }

bool HostMatmuls::can_run_on_device(const WeightSource& source) {
  return as_codes(source).precision == Precision::kCodes && source.lora.empty() &&
         cpu::chosen_kernels().has_fma;
}

std::size_t HostMatmuls::packed_bytes(const WeightSource& source) const {
  return cpu::Panels::bytes_for(as_codes(source));
}

std::size_t HostMatmuls::staging_bytes(const WeightSource& source) const {
  return can_run_on_device(source)
             ? WeightStreamer::bytes_for(packed_bytes(source) / source.groups, source.groups)
             : 0;
}

std::unique_ptr<Weight> HostMatmuls::pack(const WeightSource& source) {
  if (source.groups > CpuWorker::kMaxGroups)
    throw OptionError(
        "a layer has more than the 4,096 experts that can be kept in host memory; use --device cpu");
  stream_.make_current();
  stream_.finish();  // the worker may be using the pool
  if (!pool_) {
    pool_ = std::make_unique<ThreadPool>(threads_);
    worker_ = std::make_unique<CpuWorker>(stream_, cpu::chosen_kernels(), *pool_);
    streamer_ = std::make_unique<WeightStreamer>(stream_);
    stream_.sleep_in_waits();
  }
  auto weight =
      std::make_unique<HostWeight>(source, can_run_on_device(source), cpu::chosen_kernels(), *pool_, stream_);
  weight->before_destruction = [this, own = weight.get()] {
    stream_.finish();
    streamer_->discard();
    streamer_->finish();
    std::erase(streamable_, own);
  };
  if (source.placement == Placement::kHost && weight->runs_on_device()) {
    streamer_->make_room_for(*weight);
    streamable_.push_back(weight.get());
  }
  return weight;
}

void HostMatmuls::resize_cache(std::size_t bytes) {
  std::vector<HostWeight*> experts = streamable_;
  std::erase_if(experts, [](const HostWeight* weight) { return weight->groups == 1; });
  if (experts.empty()) return;
  std::size_t slot_bytes = 0;  // of one expert in each layer
  for (const HostWeight* weight : experts) slot_bytes += weight->group_bytes();
  streamer_->discard();
  for (HostWeight* weight : experts)
    weight->resize_cache(static_cast<int>(std::min<std::size_t>(bytes / slot_bytes, weight->groups)));
}

void HostMatmuls::refresh_cache() {
  constexpr std::size_t kRoundBytes = 32 << 20;  // the copies hold up the round for about a millisecond
  for (HostWeight* weight : streamable_) weight->cache.end_round();
  for (std::size_t i = 0, copied = 0; i < streamable_.size() && copied < kRoundBytes; ++i) {
    HostWeight& weight = *streamable_[next_refreshed_++ % streamable_.size()];
    if (!weight.swap_cached_group()) continue;
    copied += weight.group_bytes();
    streamer_->discard();
  }
}

void HostMatmuls::multiply(const MatmulOp& op) {
  const auto& weight = static_cast<const HostWeight&>(op.weight);
  const int rows = op.in.rows;
  if (rows == 0) return;
  CodedProduct product{.weights = weight.view(),
                       .slab = {op.groups, weight.groups, rows, 0, rows},
                       .in = op.in.columns(0, weight.inputs),
                       .out = op.out.columns(0, weight.cols),
                       .adds = op.write == Write::kAdd,
                       .end_group = weight.groups};
  if (weight.cached_groups() == weight.groups) return multiply_coded(stream_, product);
  // Each thread multiplies about one row in the time that PCIe takes to copy the weights.
  if (weight.runs_on_device() && !captured_jobs_ && rows / weight.groups >= std::max(threads_, 4))
    return streamer_->multiply({std::ranges::find(streamable_, &weight), streamable_.end()}, product);
  const Matrix in = product.in;
  const Matrix out = product.out;
  for (RowSlab& slab = product.slab; slab.first < rows; slab.first += slab.rows) {
    slab.rows = std::min(rows - slab.first, CpuWorker::max_rows(weight));
    product.in = in.from(slab.first);
    product.out = out.from(slab.first);
    worker_->post(weight, product);
    expect_jobs(1);
    if (weight.cached_groups() > 0) multiply_coded(stream_, product);
    worker_->collect(product);
  }
}

int HostMatmuls::end_capture() { return std::exchange(captured_jobs_, std::nullopt).value_or(0); }

void HostMatmuls::expect_jobs(int jobs) {
  if (captured_jobs_) {
    *captured_jobs_ += jobs;
  } else if (jobs > 0) {
    worker_->expect(jobs);
  }
}

}  // namespace forerun::cuda
