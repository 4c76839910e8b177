#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/link.h"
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

struct BackendTraits {
  std::string name;        // "cpu", "cuda" or "reference"
  std::string detail;      // the hardware, for people
  std::string arithmetic;  // back ends of one build give the same bits if this is the same
  DType activations;       // the type of a matmul's input
  DType queries;           // and of rotated queries
  RoundMode round_mode;
  bool host_visible_memory;  // the host may read the back end's memory directly
  int cheap_rows;            // about so many rows share one pass over the weights at little extra cost
  int prompt_chunk;          // prompt rows in one round that keep the arithmetic units busy
  int max_batch;             // a default
  Precision drafters = Precision::kBf16;  // the fastest that leaves their guesses as they were
  std::size_t memory_id = 0;              // the same for a host's back ends that share their memory
  bool has_fp8 = true;                    // else such weights are widened to bf16

  bool runs_ahead() const { return round_mode == RoundMode::kAhead; }
};

// Marks a place in the queue of ops.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual void record() = 0;
  virtual void wait() = 0;
};

// Enqueues again the ops that were captured, with the same arguments.
using Graph = std::function<void()>;

// One timed pass of the plainest kernels, in bytes and in floating-point operations a second.
class Ceilings {
 public:
  virtual ~Ceilings() = default;
  virtual double read_bandwidth() = 0;
  virtual double peak_flops() = 0;
  virtual double library_flops() { return 0; }  // of a large product in cuBLAS, if that is installed
};

struct TimedPart {
  std::string name;
  double seconds;
};

// Tells what the device spends its time on. It sees the graphs that are captured while it lives, and slows
// them.
class Meter {
 public:
  virtual ~Meter() = default;
  virtual std::vector<TimedPart> read() = 0;  // since the last call, the first of which says nothing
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
  virtual Memory allocate(std::size_t bytes) = 0;  // zeroed
  virtual Memory allocate_download_target(std::size_t bytes) = 0;
  virtual std::unique_ptr<Weight> pack(const WeightSource& source) = 0;

  // `host` may be reused at once. Neither copy can be captured.
  virtual void upload(void* device, const void* host, std::size_t bytes) = 0;
  virtual void download(void* target, const void* device, std::size_t bytes) = 0;
  virtual std::unique_ptr<Fence> make_fence() = 0;
  // Calls `enqueue_ops` once, and runs none of its ops. Only back ends that run ahead capture.
  virtual Graph capture(const std::function<void()>& enqueue_ops) = 0;

  // Between the memory of ranks that each have a device, if that is not the host's. Its calls are ops.
  virtual std::unique_ptr<Link> link(int /*rank*/, int /*size*/, Link& /*hosts*/) { return nullptr; }

  virtual int head_stride(Heads heads) const = 0;             // refuses shapes that it has no kernels for
  virtual void check_mla(const MlaShape& /*shape*/) const {}  // likewise
  // Without query heads, it is for MlaAttentionOp.
  virtual std::size_t attention_scratch_bytes(Heads heads, const AttentionSpace& space) const = 0;
  virtual std::size_t sample_scratch_bytes(int vocabulary) const = 0;

  virtual void enqueue(const Op& op) = 0;

  // For other engines. The ops that follow go to this CUDA stream, whose other work may write their inputs.
  // If `is_settled`, none that still runs writes the next op's weights, batch or old keys, so it may fetch
  // those early.
  virtual void use_stream(void* /*handle*/, bool /*is_settled*/) {}
};

}  // namespace forerun
