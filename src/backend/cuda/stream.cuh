#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "base/host_memory.h"

namespace forerun::cuda {

// In device code: whether this is the build for Hopper, or the one for sm_80 that all other GPUs run.
#if __CUDA_ARCH__ >= 900
constexpr bool kIsHopper = true;
#else
constexpr bool kIsHopper = false;
#endif

// Throws an Error such as "CUDA failed <doing>: <reason>", unless `status` is success.
void check(cudaError_t status, const char* doing);

Memory allocate_device(std::size_t bytes);
Memory allocate_pinned(std::size_t bytes);
// Pins host memory while the result lives, unless the driver will pin no more. Copies then only take longer.
Memory pin(void* data, std::size_t bytes);

// Null for no values. The copy is on the default stream.
template <class T>
Memory copy_to_device(const std::vector<T>& values) {
  if (values.empty()) return {};
  Memory memory = allocate_device(values.size() * sizeof(T));
  check(cudaMemcpy(memory.get(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice),
        "to upload weights");
  return memory;
}

// The parts of a round, for profiling and for programmatic dependent launch (PDL). With PDL, on Hopper, a
// kernel starts while those before it still run, and may touch their inputs and outputs only after
// wait_for_earlier_kernels(). Until then a kLayers kernel fetches weights and reads the batch. That is safe
// because the first one after any other part does not start early.
enum class Part { kLayers, kScans, kLookup, kBookkeeping, kBetween, kPaused };

struct Change {
  Part from;
  Part to;
};

struct Launch {
  dim3 grid;
  int threads;
  Part part = Part::kLayers;
  int shared_bytes = 0;
  int cluster = 1;  // blocks along x
};

class Stream {
 public:
  explicit Stream(int device);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  cudaStream_t handle() const { return handle_; }
  int device() const { return device_; }
  void make_current() const;  // makes its GPU the calling thread's current device
  // Sends later launches to another library's stream. See Backend::use_stream().
  void borrow(cudaStream_t handle, bool is_settled);
  void finish() const { cudaStreamSynchronize(own_); }
  void wait_for(cudaEvent_t event);
  void sleep_in_waits() { sleeps_in_waits_ = true; }  // and so leaves the waiting thread's core to others
  // For a watchdog: a number for the call of wait_for() that is under way, or 0.
  std::uint64_t current_wait() const { return current_wait_; }
  // The process is about to end, and the stream's results are invalid: wait_for() no longer returns.
  void abandon() { is_abandoned_ = true; }
  int multiprocessors() const { return multiprocessors_; }
  bool is_hopper() const { return is_hopper_; }  // kIsHopper of the kernels that the driver loads
  // The most shared memory of a block. Before Hopper, this is the limit of consumer cards.
  int max_shared_bytes() const { return (is_hopper_ ? 227 : 99) * 1024; }

  // Words on the device for counting across a kernel's blocks, after wait_for_earlier_kernels(). Every kernel
  // leaves them zero. Null on a borrowed stream, since kernels may then run side by side.
  static constexpr int kCounters = 1024;
  unsigned* counters() const { return handle_ == own_ ? static_cast<unsigned*>(counters_.get()) : nullptr; }

  // Which of the two buffers for a LoRA's A x the last matmul has cleared, or -1. A graph cannot know what
  // ran before its first layer, so entering any part but kLayers resets this.
  int cleared_lora_buffer = -1;

  // Every kernel takes its arguments as one struct.
  template <auto Kernel, class Args>
  void launch(const Launch& shape, Args args) {
    void (*const kernel)(Args) = Kernel;
    static std::array<std::once_flag, kMaxDevices> prepared;
    std::call_once(prepared.at(device_), &Stream::prepare, this, reinterpret_cast<const void*>(kernel));
    enqueue(reinterpret_cast<const void*>(kernel), shape, &args);
  }

  // Whatever is enqueued next belongs to `part`. launch() calls this itself.
  void enter(Part part);
  // `kernel` is launched wherever the part changes.
  void stamp_with(void (*kernel)(Change));
  void stop_stamping() { stamp_ = nullptr; }

 private:
  static constexpr int kMaxDevices = 64;

  void prepare(const void* kernel) const;
  void enqueue(const void* kernel, const Launch& shape, void* args);
  void start(const void* kernel, const Launch& shape, void* args, bool early) const;

  int device_;
  cudaStream_t own_ = nullptr;
  cudaStream_t handle_ = nullptr;
  int multiprocessors_ = 0;
  Memory counters_;
  std::uint64_t waits_ = 0;
  std::atomic<std::uint64_t> current_wait_ = 0;
  std::atomic<bool> is_abandoned_ = false;
  bool is_hopper_ = false;
  bool sleeps_in_waits_ = false;
  Part part_ = Part::kBetween;
  void (*stamp_)(Change) = nullptr;
};

// The two halves of PDL. At least one block of every kernel must wait: that is what makes waiting transitive.
__device__ inline void let_next_kernel_start() {
  if constexpr (kIsHopper) asm volatile("griddepcontrol.launch_dependents;");
}
__device__ inline void wait_for_earlier_kernels() {
  if constexpr (kIsHopper) asm volatile("griddepcontrol.wait;" ::: "memory");
}

}  // namespace forerun::cuda
