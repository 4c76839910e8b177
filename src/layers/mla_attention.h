#pragma once

#include <memory>

#include "layers/mla_latents.h"

namespace forerun {

struct MlaConfig {
  int hidden = 0;
  MlaShape shape;
  int query_rank = 0;  // 0 if queries have no low-rank projection
  Rope rope;
  // GLM-5: if set, the layer has no indexer, and attends to the keys that the last indexer has selected.
  int reused_top_k = 0;
};

// Scratch memory for MlaAttentionOp, for rows with up to `factor` times as many keys as the context has
// tokens.
Scratch<AttentionSpace> declare_mla_space(const Builder& b, int factor = 1);
// The cells that an indexer selects for each row. All layers with the same width share them.
Scratch<DeviceTable<int>> declare_selection(const Builder& b, int width);
// Scratch memory for IndexerTopKOp's scores.
Scratch<DeviceTable<float>> declare_index_scores(const Builder& b, int ratio);
// Refuses --kv-cache-dtype int8, and on loading the shapes that the back end has no kernels for.
void check_mla_support(const Builder& b, const MlaShape& shape);

// A layer's part of the latent cache, and attention over it.
class MlaKv {
 public:
  // `shape` is this rank's.
  MlaKv(const Builder& b, const MlaShape& shape, const Rope& rope);

  bool is_sharded() const { return slot_.is_sharded; }
  int rope() const { return rope_; }
  DeviceTable<Bf16> cells(const Forward& f) const { return f.caches.kv[slot_.cache].cells(slot_.layer); }
  // `queries` and `out` have a row for each pair of a head and a token.
  MlaAttentionOp attention(const Forward& f, Matrix queries, float scale, Matrix out) const;

 private:
  KvLocation slot_;
  int rope_;
  int window_;
  Scratch<AttentionSpace> space_;
};

// DeepSeek's multi-head latent attention (MLA), with V3.2's indexer for sparse attention. The KV
// up-projection is always absorbed into the queries and the output, also in prefill: a token that was once
// decoded may be prefilled again, and must get the same bits.
class MlaAttention final : public Attention {
 public:
  using Config = MlaConfig;

  MlaAttention(const Builder& b, const MlaConfig& config);
  ~MlaAttention() override;

  void operator()(const Forward& f, const LinearInput& in, Output out) const override;
  void store_kv(const Forward& f, Matrix in) const override;

 private:
  struct Buffers;
  struct Indexer;

  MlaStoreOp project_down(const Forward& f, const LinearInput& in) const;

  Slice heads_;
  MlaShape shape_;
  float scale_;
  MlaKv kv_;
  MlaLatents latents_;
  Norm kv_norm_;
  Linear queries_;
  WeightPtr key_up_;    // for each head: from a query to the latent space
  WeightPtr value_up_;  // for each head: from the latent space to a value
  Linear output_;
  std::unique_ptr<Indexer> indexer_;
  std::optional<Scratch<DeviceTable<int>>> selected_;
  Scratch<Buffers> buffers_;
};

}  // namespace forerun
