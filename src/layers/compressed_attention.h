#pragma once

#include "layers/compressed_kv.h"

namespace forerun {

struct CompressedAttentionConfig {
  NormConfig norm;  // of the hidden size
  CompressedKvConfig kv;
  int query_rank = 0;
  // Each group of heads has its own low-rank output projection.
  int output_groups = 0;
  int output_rank = 0;
};

// DeepSeek-V4's attention. A token's one cached vector is both key and value for all heads, its rotated part
// included. A row attends to a sliding window of those, and in most layers to compressed entries for the
// whole context: all of them, or an indexer's choice. Tensor parallelism splits it by output groups.
class CompressedAttention final : public Attention {
 public:
  CompressedAttention(const Builder& b, const CompressedAttentionConfig& config);
  ~CompressedAttention() override;

  void operator()(const Forward& f, const LinearInput& in, Output out) const override;
  void store_kv(const Forward& f, Matrix in) const override { kv_.store(f, in, latents_.project(f, in)); }

 private:
  struct Buffers;
  struct Indexer;

  Slice groups_;
  Slice heads_;
  MlaShape shape_;
  float epsilon_;
  CompressedKv kv_;
  MlaLatents latents_;
  Linear query_up_;
  std::unique_ptr<Indexer> indexer_;
  Linear output_down_;
  Linear output_up_;
  const float* sinks_ = nullptr;
  Scratch<Buffers> buffers_;
};

}  // namespace forerun
