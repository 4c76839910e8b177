#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "backend/cpu/panels.h"
#include "backend/cuda/host/coded_matmul.cuh"
#include "backend/expert_cache.h"

namespace forerun::cuda {

// A weight in the CPU's panels. With Placement::kHost they are in host memory, and the GPU may cache some
// groups. With Placement::kDeviceAsHost the GPU has all groups, and the host none.
class HostWeight final : public Weight {
 public:
  // `runs_on_device` is HostMatmuls::can_run_on_device().
  HostWeight(const WeightSource& source, bool runs_on_device, const cpu::Kernels& kernels, ThreadPool& pool,
             Stream& stream);
  ~HostWeight() override;

  const cpu::Panels& panels() const { return *panels_; }
  bool runs_on_device() const { return view_.table != nullptr; }
  bool is_pinned() const { return pinning_ != nullptr; }
  const DevicePanels& view() const { return view_; }
  std::size_t group_bytes() const { return sizeof(cpu::Pair) * view_.group_pairs * planes_; }

  int cached_groups() const { return slots_; }
  void resize_cache(int slots);
  bool swap_cached_group();  // returns whether the cache has changed

  // Copies the groups that are not cached to `staging`, from `first` to `end`.
  GroupWords stage(int first, int end, void* staging, cudaStream_t copies) const;

  mutable ExpertCache cache;
  std::function<void()> before_destruction;

 private:
  template <class T>
  const T* keep_on_device(const T* values, std::size_t count);
  void describe(const WeightSource& source, const cpu::Kernels& kernels);
  void copy_groups(int first, int count, GroupWords to, cudaStream_t copies) const;
  GroupWords cached_words(int group) const;
  void update_table(int group);

  Stream& stream_;
  std::unique_ptr<cpu::Panels> panels_;
  int planes_;
  Memory pinning_;
  std::vector<Memory> constants_;
  DevicePanels view_{};
  int slots_ = 0;
  Memory cached_;  // [plane][slot]
};

}  // namespace forerun::cuda
