#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "layers/context_parallel.h"
#include "layers/layer_stack.h"
#include "layers/sharded_kv.h"

// What layers work with during a forward pass.
namespace forerun {

// The largest forward pass, for which scratch buffers are sized.
struct PassSizes {
  int hidden;
  int rows;
  int length;
  int draft_rows = 0;  // rows of draft trees or blocks, for which some layers keep extra buffers
};

// Allocates the scratch buffers that layers have declared. A matrix gets `per_row` rows for each row of a
// batch.
struct ScratchAllocator {
  Arena& arena;
  const LayerStack& stack;
  PassSizes sizes;

  Matrix f32(int cols, int per_row = 1) const {
    return arena.matrix(DType::kF32, per_row * sizes.rows, cols);
  }
  Matrix activations(int cols, int per_row = 1) const {
    return arena.matrix(stack.backend().traits().activations, per_row * sizes.rows, cols);
  }
};

// A handle for one declared scratch buffer.
template <class T>
struct Scratch {
  int index = -1;
};

// The activation memory of a LayerStack, allocated once.
class Workspace {
 public:
  Workspace(Arena& arena, const LayerStack& stack, const PassSizes& sizes);

  template <class T>
  const T& operator[](Scratch<T> scratch) const {
    return *static_cast<const T*>(scratch_[scratch.index].get());
  }

  std::vector<Matrix> rotations;  // RoPE's cosines and sines, by Builder::rope()
  Batch windowed;                 // see Forward::in_window_blocks()
  AllReduceScratch all_reduce;
  std::optional<ContextParallel> context;
  std::unique_ptr<const ShardedKv> sharded;  // null unless a layer's KV is sharded

 private:
  std::vector<std::shared_ptr<void>> scratch_;
};

// Where a layer puts its fp32 result.
struct Output {
  Matrix to;
  Write write;
};
inline Output add_to(Matrix residual) { return {residual, Write::kAdd}; }
inline Output store_in(Matrix out) { return {out, Write::kStore}; }

// One forward pass.
struct Forward {
  const LayerStack& stack;
  const Workspace& workspace;
  const Caches& caches;
  Batch batch;
  // If set, this batch says which keys each row attends to. A block drafter's rows also see later rows.
  const Batch* visible = nullptr;
  // Nothing reads the layer's output, so attention may stop after storing its KV.
  bool only_fills_caches = false;
  // For bidirectional attention within images: one batch with the blocks of the full-attention layers, and
  // one with those of the sliding windows. Null if the round has no such image.
  const Batch* whole_images = nullptr;
  const Batch* windowed_whole_images = nullptr;
  Matrix embedded;  // the input of layer 0, for DecoderConfig::rereads_embedding

  void enqueue(const Op& op) const { stack.enqueue(op); }
  Ranks* ranks() const { return stack.options().ranks; }
  template <class T>
  const T& operator[](Scratch<T> scratch) const {
    return workspace[scratch];
  }

  // Null unless context parallelism has split the batch.
  const ContextParallel* context() const {
    return batch.is_split && workspace.context ? &*workspace.context : nullptr;
  }
  const Batch& attended_batch() const { return visible != nullptr ? *visible : batch; }
  // The same batch, with its cells in the blocks of the sliding-window layers whose KV expires.
  Batch in_window_blocks(Batch own) const;
  ShardedKv::View in_shard() const { return workspace.sharded->view(batch, caches); }

  // Call these before the first layer. begin_pass() tells the other ranks that MoE collectives follow.
  void begin_pass(Pass::Kind kind) const;
  void fill_rope_tables(DeviceSpan<Row> rows) const;
  void map_to_own_blocks() const;  // of the sliding windows, and of a KvShard

  // After verification: commits every cache.
  void commit(DeviceSpan<Outcome> outcomes) const;
};

// Joins the MoE collectives of one pass with an empty batch, so that other replicas do not block.
void serve_other_replicas(const LayerStack& stack, const Workspace& workspace);

// A Linear's input, perhaps with a norm that has not run yet. Pass it to one Linear, or call computed(); only
// then are `values` valid.
struct LinearInput {
  Matrix values;
  std::optional<RmsNormOp> norm;

  LinearInput(Matrix ready) : values(ready) {}
  LinearInput(const RmsNormOp& pending) : values(pending.out), norm(pending) {}

  int rows() const { return values.rows; }
  // Runs the norm on its own.
  Matrix computed(const Forward& f) const {
    if (norm) f.enqueue(*norm);
    return values;
  }
};

// Attention or an MLP: a layer between a normed input and the residual stream.
class Sublayer {
 public:
  virtual ~Sublayer() = default;

  virtual void operator()(const Forward& f, const LinearInput& in, Output out) const = 0;
};

class Attention : public Sublayer {
 public:
  // Writes the rows' KV to the cache and computes nothing else. It needs Builder::with_store_kv(),
  // and a layer that is not recurrent.
  virtual void store_kv(const Forward& /*f*/, Matrix /*in*/) const { FORERUN_CHECK(false); }
};

}  // namespace forerun
