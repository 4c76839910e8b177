#pragma once

#include "layers/gqa_attention.h"
#include "layers/mla_attention.h"

namespace forerun {

struct SparseGqaConfig {
  GqaConfig gqa;  // with head norms, partial RoPE and an output gate
  int index_heads = 0;
  int index_head_dim = 0;
  int ratio = 0;   // the tokens of a group, a power of two
  int budget = 0;  // the most tokens of whole groups that a row attends to
};

// Qwen4's sparse attention. An indexer scores each aligned group of tokens by its mean key. A row attends to
// the tokens of the best groups, and to those of its own unfinished group. Tensor parallelism splits it by
// heads.
class SparseGqaAttention final : public Attention {
 public:
  using Config = SparseGqaConfig;

  SparseGqaAttention(const Builder& b, const SparseGqaConfig& config);

  void operator()(const Forward& f, const LinearInput& in, Output out) const override;
  void store_kv(const Forward& f, Matrix in) const override;

 private:
  struct Buffers {
    Matrix projected, index_projected, index_queries;
    Matrix queries, mixed;  // a row for each head and token
    Matrix attended;
  };

  void load_norms(WeightLoader& loader, const Builder& b, const NormConfig& norm);
  HeadRotary with_rotations(const Forward& f, HeadRotary rotary) const;
  DeviceTable<Bf16> index_cells(const Forward& f) const;
  DeviceTable<int> select(const Forward& f, int rows) const;

  Slice query_heads_;
  Slice kv_heads_;
  MlaShape shape_;        // of one KV head and its queries
  MlaShape index_shape_;  // an index cell has the token's own key, and then that of the group that it ends
  EntryMap entries_;
  Rope rope_;
  std::vector<MlaKv> kv_;  // by KV head
  KvLocation index_location_;
  Linear qkv_;
  Linear index_qk_;
  Linear output_;
  HeadRotary query_rotary_{}, key_rotary_{}, index_rotary_{};
  Compressor pooling_;
  Matrix index_weights_;  // ones
  Scratch<Buffers> buffers_;
  Scratch<DeviceTable<float>> scores_;
  Scratch<DeviceTable<int>> selected_;
};

}  // namespace forerun
