// MiniMax M2: GQA with partial RoPE, and Mixtral's experts with sigmoid routing. The Q norm and the K norm
// each span all heads.
#include "models/llama.h"
#include "models/registry.h"

namespace forerun {

DecoderSpec read_minimax_m2(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 196608, "rope_theta": 5e6,
      "head_dim": 128, "num_key_value_heads": 8, "num_local_experts": 256, "num_experts_per_tok": 8})");
  const DecoderConfig c = read_decoder_config(fields);
  const int head_dim = read_heads(fields, c).head_dim;
  // The 0.5 keeps the count exact when the share is multiplied back and truncated.
  GqaConfig attention = read_partial_gqa(fields, c, (fields.count("rotary_dim", head_dim) + 0.5) / head_dim);
  attention.qk_norm = c.norm;
  attention.norms_all_heads = true;
  MoeConfig moe{.routing = read_routing(fields, "num_local_experts"),
                .expert = {.hidden = c.hidden, .intermediate = c.intermediate, .names = MlpNames::numbered()},
                .names = {.router_bias = "e_score_correction_bias"}};
  moe.routing.scoring = Scoring::kSigmoid;
  moe.routing.normalizes = true;
  const LlamaLayerConfig layer{
      .norm = c.norm, .attention = attention, .moe = moe, .names = {.mlp = "block_sparse_moe"}};
  return decoder_of<LlamaLayer>(c, std::vector(c.num_layers, layer));
}

}  // namespace forerun
