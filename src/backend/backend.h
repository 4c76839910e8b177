#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/host_weights.h"
#include "backend/link.h"
#include "backend/offloader.h"
#include "base/host_memory.h"
#include "ops/op.h"

namespace forerun {

// How the host drives a back end.
enum class RoundMode {
  // Ops return before they have run. The host plans the next round while one is in flight, so it cannot know
  // how many rows are in use: it pads to bucketed sizes, and replays captured graphs.
  kAhead,
  // Ops have run when they return, so a round is sized after drafting and is never padded.
  kImmediate,
};

// Large prefill rounds have a multiple of this many rows, which a GPU's matmul tiles of 128, 192 and 256 rows
// all divide.
constexpr int kLargeChunkStep = 768;

struct BackendTraits {
  std::string name;        // "cpu", "cuda" or "reference"
  std::string detail;      // a description of the hardware, for display
  std::string arithmetic;  // within one build, back ends that agree in this give the same bits
  DType activations;       // the type of a matmul's input
  DType queries;           // the type of queries after RoPE
  RoundMode round_mode;
  bool host_visible_memory;  // the host may read the back end's memory directly
  int cheap_rows;            // about this many rows share one pass over the weights at little extra cost
  int prefill_chunk;         // the prefill chunk, in rows, that keeps the arithmetic units busy
  int max_batch;             // the default for --max-batch
  Precision drafters = Precision::kBf16;  // the fastest drafter format that costs no acceptance
  std::size_t memory_id = 0;              // equal for the back ends of one host that share their memory
  bool has_fp8 = true;                    // if false, FP8 weights are dequantised to bf16
  int large_chunk = 0;                    // the largest chunk that still speeds up a dense model, or 0
  bool has_own_memory = false;            // its memory is not taken from the host's

  bool runs_ahead() const { return round_mode == RoundMode::kAhead; }
};

// Marks a place in the queue of ops, like a CUDA event.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual void record() = 0;
  virtual void wait() = 0;
};

// Times the ops between start() and stop() by the device's own clock.
class DeviceTimer {
 public:
  virtual ~DeviceTimer() = default;
  virtual void start() = 0;
  virtual void stop() = 0;
  virtual double seconds() const = 0;  // only after a later Fence has been waited for
};

// Replays captured ops with the same arguments, like a CUDA graph.
using Graph = std::function<void()>;

// Measures the roofline: each call times the simplest possible kernel, in bytes or FLOPs per second.
class Ceilings {
 public:
  virtual ~Ceilings() = default;
  virtual double read_bandwidth() = 0;
  virtual double peak_flops() = 0;
  virtual double library_flops() { return 0; }  // of a large cuBLAS GEMM, if cuBLAS is installed
};

struct TimedPart {
  std::string name;
  double seconds;
};

// Profiles the device's time by part. It covers, and slows down, only the graphs captured while it exists.
class Meter {
 public:
  virtual ~Meter() = default;
  virtual std::vector<TimedPart> read() = 0;  // since the last call; the first result is meaningless
};

// Ops take effect in the order of the calls. A row's result never depends on the other rows, on their number
// or on the number of threads: the arithmetic is fixed at load, and those choose only the schedule.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const BackendTraits& traits() const = 0;
  virtual std::unique_ptr<Ceilings> ceilings() = 0;
  virtual std::unique_ptr<Meter> meter() { return nullptr; }

  virtual std::size_t free_memory() const = 0;
  virtual std::size_t total_memory() const = 0;
  // What pack() has allocated beside the weights.
  virtual std::size_t matmul_scratch_bytes() const { return 0; }
  virtual Memory allocate(std::size_t bytes) = 0;  // zeroed
  virtual Memory allocate_download_target(std::size_t bytes) = 0;
  virtual std::unique_ptr<Offloader> offloader(const OffloadLayout& layout) {
    return make_host_offloader(layout);
  }
  // The memory that pack() expects to take. On CUDA, a weight that falls back to 16 bits takes more.
  virtual std::size_t packed_bytes(const WeightSource& source) const { return source.bytes(); }
  virtual std::unique_ptr<Weight> pack(const WeightSource& source) = 0;
  virtual HostWeights* host_weights() { return nullptr; }  // null if the back end computes on the host

  // `host` may be reused at once. Neither copy can be captured.
  virtual void upload(void* device, const void* host, std::size_t bytes) = 0;
  virtual void download(void* target, const void* device, std::size_t bytes) = 0;
  virtual std::unique_ptr<Fence> make_fence() = 0;
  virtual std::unique_ptr<DeviceTimer> make_timer() { return nullptr; }  // null if the device has no clock
  // Calls `enqueue_ops` once, and runs none of its ops. Only back ends that run ahead capture.
  virtual Graph capture(const std::function<void()>& enqueue_ops) = 0;

  // Collectives on device memory, for ranks that each have a device; null if that memory is the host's. Its
  // calls are queued like ops.
  virtual std::unique_ptr<Link> link(int /*rank*/, int /*size*/, Link& /*hosts*/) { return nullptr; }

  // These two throw for shapes that the back end has no kernels for.
  virtual int head_stride(Heads heads) const = 0;
  virtual void check_mla(const MlaShape& /*shape*/) const {}
  // With heads.queries == 0, the size is for MlaAttentionOp.
  virtual std::size_t attention_scratch_bytes(Heads heads, const AttentionSpace& space) const = 0;
  virtual std::size_t sample_scratch_bytes(int vocabulary) const = 0;

  virtual void enqueue(const Op& op) = 0;

  // For forerun.ops: enqueues the following ops on this CUDA stream, whose other work may write their inputs.
  // `is_settled` promises that no running work writes the next op's weights, batch or old keys, so it may
  // prefetch those.
  virtual void use_stream(void* /*handle*/, bool /*is_settled*/) {}
};

}  // namespace forerun
