#pragma once

#include <optional>

#include "layers/group_rms_norm.h"
#include "layers/linear.h"

namespace forerun {

struct GqaNames {
  std::string fused;  // if set, this module has the rows of q_proj, k_proj and v_proj
  std::string query = "q_proj";
  std::string key = "k_proj";
  std::string value = "v_proj";
  std::string output = "o_proj";
  std::string query_norm = "q_norm";
  std::string key_norm = "k_norm";
};

struct GqaConfig {
  int hidden = 0;
  Heads heads;
  Rope rope;
  int window = 0;  // 0 for full attention
  bool qkv_bias = false;
  bool output_bias = false;
  std::optional<NormConfig> qk_norm;  // an RMSNorm on each query and key head; its `size` is ignored

  int rotary_dim = 0;             // partial RoPE: the leading elements of a head that rotate; 0 for all
  bool interleaved_rope = false;  // RoPE pairs neighbouring elements, as in GPT-J
  bool has_sinks = false;         // attention sinks: each head's softmax has one more, learnt logit
  bool has_output_gate = false;   // in q_proj, each head's query is followed by sigmoid gates for its output

  // Gemma 4's options. The first two need `qk_norm`.
  bool scales_scores = true;     // by 1 / sqrt(head_dim)
  bool norms_values = false;     // an RMSNorm without weights on each value head
  bool keys_are_values = false;  // k_proj serves as v_proj too

  std::optional<KvLocation> shared_kv;  // the layer reads this KV, and has no k_proj or v_proj
  int input_vectors = 1;                // EAGLE-3's first layer reads an embedding beside a hidden state

  bool norms_all_heads = false;  // MiniMax: `qk_norm` spans all query heads together, and all key heads
  float temperature_beta = 0;    // see ScaleQueriesOp
  int temperature_period = 1;
  GqaNames names;
  bool sees_whole_images = false;  // Gemma: an image's rows attend to each other in both directions
};

// Grouped-query attention (GQA), of which multi-head and multi-query attention are special cases. Tensor
// parallelism splits it by heads.
class GqaAttention final : public Attention {
 public:
  using Config = GqaConfig;

  GqaAttention(const Builder& b, const GqaConfig& config);

  void operator()(const Forward& f, const LinearInput& in, Output out) const override;
  void store_kv(const Forward& f, Matrix in) const override;

  KvLocation kv_location() const { return kv_; }

 private:
  struct Buffers {
    Matrix projected;
    Matrix queries;
    AttentionSpace space;
  };

  static Buffers make_buffers(const ScratchAllocator& allocator);
  void load_vectors(WeightLoader& loader, const std::string& prefix, const GqaConfig& config);
  KvLayer cache(const Forward& f) const;
  Rotary rotary(Matrix rotations) const { return {rotations, query_norm_, key_norm_, value_norm_}; }

  Slice query_heads_;
  Slice kv_heads_;
  Heads heads_;
  int window_;
  int rope_;
  bool owns_kv_;
  bool has_output_gate_;
  bool sees_whole_images_;
  KvLocation kv_;
  Linear qkv_;
  Linear output_;
  std::unique_ptr<Linear> kv_alone_;  // a second copy of k_proj and v_proj, for store_kv()
  Norm query_norm_;
  Norm key_norm_;
  Norm value_norm_;
  std::unique_ptr<GroupRmsNorm> all_queries_norm_;
  std::unique_ptr<GroupRmsNorm> all_keys_norm_;
  float temperature_beta_;
  int temperature_period_;
  const float* sinks_ = nullptr;
  Scratch<Buffers> buffers_;
  Scratch<Matrix> attended_;
};

}  // namespace forerun
