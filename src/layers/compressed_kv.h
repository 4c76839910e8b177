#pragma once

#include "layers/mla_attention.h"

namespace forerun {

struct CompressedKvConfig {
  MlaShape shape;  // v_dim is the whole cached vector, and kv_lora_rank the part that RoPE leaves alone
  Rope rope;
  int window = 0;
  // The tokens of an entry, a power of two; 0 for no entries. With an indexer, entries overlap.
  int ratio = 0;
  bool rounds_to_fp8 = false;  // see WindowMlaStoreOp
};

// What a DeepSeek-V4 layer caches: a vector for each token of its sliding window, and compressed entries. The
// compressors' inputs stay in the window's blocks too, so a prefix cache hit may end at any block.
class CompressedKv {
 public:
  CompressedKv(const Builder& b, const CompressedKvConfig& config, const NormConfig& norm);

  int rope() const { return rope_; }
  // Caches the rows' vectors, and the entries that they complete. `in` is the layer's input.
  void store(const Forward& f, Matrix in, Matrix vectors) const;
  // An op with the keys that each row sees. The caller adds the queries.
  MlaAttentionOp attention(const Forward& f) const;

 private:
  void declare_compressors(const Builder& b, int hidden);
  Batch in_own_blocks(const Forward& f, const Batch& batch) const;
  DeviceTable<Bf16> keys(const Forward& f) const;

  CompressedKvConfig config_;
  int rope_;
  int window_;
  KvLocation location_;
  Norm norm_;
  std::unique_ptr<Linear> compressor_inputs_;
  std::vector<Compressor> compressors_;  // attention's, then the indexer's
  Scratch<Matrix> inputs_;
  Scratch<AttentionSpace> space_;
};

}  // namespace forerun
