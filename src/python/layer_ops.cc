// Bindings for the engine's own kernels: matmul, norm, attention and sampling.
#include "ops/op.h"
#include "python/arguments.h"

namespace forerun::python {
namespace {

// Python allocates these structs as rows of bytes.
template <class T>
DeviceSpan<T> structs_in(const Argument& bytes) {
  FORERUN_CHECK(bytes.size(1) == sizeof(T));
  return {bytes.data<T>(), bytes.size(0)};
}

Batch batch_in(const Arguments& a) {
  return {.runs = structs_in<SequenceRows>(a["runs"]),
          .rows = structs_in<Row>(a["rows"]),
          .near_cells = {a["near_cells"].data<int>(), kNearKeys},
          .blocks = {a["block_table"].data<int>(), a["block_table"].size(1)}};
}

KvCache cache_in(const Arguments& a) {
  const Argument& cache = a["cache"];  // [layer][block][head][keys, then values][token * element]
  return {cache.data<Bf16>(),
          {a["query_heads"].integer(), cache.size(2), a["width"].integer(), cache.size(4) / kBlockTokens},
          cache.size(0),
          cache.size(1)};
}

}  // namespace

OpTable layer_ops() {
  OpTable ops;
  ops["linear"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(MatmulOp{a["x"].matrix(), a["weight"].weight(), a["out"].matrix()});
  };
  ops["rms_norm"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(
        RmsNormOp{a["x"].matrix(), {a["weight"].data<float>(), a["eps"].real()}, a["out"].matrix()});
  };
  ops["plan"] = [](Backend& backend, const Arguments& a) {
    const Batch batch = batch_in(a);
    backend.enqueue(interop::PlanBatchOp{{a["starts"], batch.rows.size},
                                         {a["lengths"], a["block_table"], kBlockTokens},
                                         a["is_prompt"],
                                         a["parents"],
                                         a["offsets"],
                                         batch});
  };
  ops["store"] = [](Backend& backend, const Arguments& a) {
    const Matrix projected = a["keys_and_values"].matrix();
    const Matrix identity{a["no_turn"].data<float>(), DType::kF32, projected.rows, a["width"].integer(), 0};
    KvLayer layer = cache_in(a).layer(a["layer"].integer());
    layer.heads.queries = 0;
    backend.enqueue(RopeAndStoreKvOp{projected, {identity}, layer, batch_in(a), {}});
  };
  ops["attend"] = [](Backend& backend, const Arguments& a) {
    Batch batch = batch_in(a);
    // Only the device knows which requests are prompts. Trees seldom add up to more rows than this.
    if (batch.rows.size > kMaxNodes * std::min(batch.runs.size, 16)) batch.prefill_rows = batch.rows.size;
    backend.enqueue(
        AttentionOp{a["queries"].matrix(),
                    cache_in(a).layer(a["layer"].integer(), a["window"].integer()),
                    batch,
                    {batch.rows.size, batch.blocks.width * kBlockTokens, a["scratch"].data<char>()},
                    a["out"].matrix()});
  };
  ops["commit"] = [](Backend& backend, const Arguments& a) {
    const Batch batch = batch_in(a);
    const DeviceSpan<Outcome> outcomes = structs_in<Outcome>(a["outcomes"]);
    backend.enqueue(interop::NoteOutcomesOp{batch.runs, a["path"], a["counts"], outcomes});
    backend.enqueue(MoveKvOp{cache_in(a), batch, outcomes});
  };
  return ops;
}

}  // namespace forerun::python
