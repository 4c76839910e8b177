#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/link.h"
#include "ops/operands.h"
#include "base/host_memory.h"
#include "ops/layer/indexer.h"
#include "ops/speculate/lookup.h"
#include "ops/speculate/sample.h"
#include "ops/layer/elementwise.h"
#include "ops/op.h"
#include "ops/layer/delta_rule.h"
#include "ops/speculate/logprobs.h"
#include "ops/speculate/trim_trees.h"

namespace forerun {

namespace ops {
struct Rule;
}

struct BackendTraits {
  std::string name;        // "cpu", "cuda" or "reference"
  std::string detail;      // the hardware, for people
  std::string arithmetic;  // back ends of one build give the same bits if this is the same
  DType activations;       // the type of a matmul's input
  DType queries;           // and of rotated queries
  // Ops return before they have run. The host then plans a round ahead and cannot know how many rows are in
  // use, so it pads to sizes that it can capture. Otherwise ops run at once, in memory that the host may
  // read.
  bool queued;
  int cheap_rows;    // about so many rows share one pass over the weights at little extra cost
  int prompt_chunk;  // prompt rows in one round that keep the arithmetic units busy
  int max_batch;     // a default
  Precision drafters = Precision::kBf16;  // the fastest that leaves their guesses as they were
  std::size_t memory_id = 0;              // the same for a host's back ends that share their memory
  bool has_fp8 = true;                    // else such weights are widened to bf16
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
  // Calls `enqueue` once, and runs none of its ops. Only back ends that are queued capture.
  virtual Graph capture(const std::function<void()>& enqueue) = 0;

  // Between the memory of ranks that each have a device, if that is not the host's. Its calls are ops.
  virtual std::unique_ptr<Link> link(int /*rank*/, int /*size*/, Link& /*hosts*/) { return nullptr; }

  virtual int head_stride(Heads heads) const = 0;  // refuses shapes that it has no kernels for
  virtual void check_latent(const LatentShape& /*shape*/) const {}  // likewise
  // Without query heads, it is for attend_latent().
  virtual std::size_t attention_scratch_bytes(Heads heads, const AttentionSpace& space) const = 0;
  virtual std::size_t pick_scratch_bytes(int vocabulary) const = 0;

  virtual void run(const Rule& rule, int count) = 0;
  virtual void run_teams(const RowRule& rule, int count) = 0;

  // out[i] = the row of `table` for rows[i].token, in fp32.
  virtual void embed(const Weight& table, DeviceSpan<Row> rows, Matrix out) = 0;
  // From fp32 to fp32, perhaps in place, or to activations. Without a scale it only copies.
  virtual void rms_norm(Matrix in, Norm norm, Matrix out, RowMap rows) = 0;
  void matmul(Matrix in, const Weight& weight, Matrix out, Write write) {
    grouped_matmul(in, weight, {}, out, write);
  }
  // Only the weights of groups that have rows are read.
  virtual void grouped_matmul(Matrix in, const Weight& weight, RowGroups groups, Matrix out, Write write) = 0;
  virtual void route(const RouteJob& job) {
    const int rows = job.choose.rows.size;
    run_teams(job.choose, rows);
    run(job.group, rows * job.choose.routing.chosen);
    run_teams(job.copy, rows * job.choose.routing.chosen);
  }
  // `projected` holds each row's queries, keys and values in fp32. Keys and values go to the row's cell. The
  // cache's heads may count no queries, or nothing else.
  virtual void rotate_and_store(Matrix projected, const Rotary& rotary, KvLayer cache, const Batch& batch,
                                Matrix queries) = 0;
  virtual void attend(Matrix queries, KvLayer cache, const Batch& batch, const AttentionSpace& space,
                      Matrix out) = 0;
  virtual void select_keys(const IndexJob& job) = 0;
  virtual void attend_latent(const LatentJob& job) = 0;
  virtual void scan(const ScanJob& job) = 0;

  virtual void lookup(const LookupJob& job) = 0;
  virtual void guess(const GuessJob& job) = 0;
  // Returns the rows that the next level has: on a queued back end job.width for each turn, else those in
  // use.
  virtual int grow(const GrowJob& job) = 0;
  virtual void trim(const TrimJob& job) = 0;
  // Fills in the picks along each run's accepted path, and perhaps others.
  virtual void pick(const PickJob& job) = 0;
  virtual void score(const ScoreJob& job) = 0;
  // Copies each accepted node's KV to the index of its position.
  virtual void move_kv(KvCache cache, const Batch& batch, DeviceSpan<Outcome> outcomes) = 0;

  // For other engines. The ops that follow go to this CUDA stream, whose other work may write their inputs.
  // If `is_settled`, none that still runs writes the next op's weights, batch or old keys, so it may fetch
  // those early.
  virtual void use_stream(void* /*handle*/, bool /*is_settled*/) {}
  virtual void run_op(const ops::Rule& rule) = 0;
};

}  // namespace forerun
