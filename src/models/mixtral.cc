// Mixtral: Mistral's attention, with a mixture of experts in place of every MLP.
#include "models/llama.h"
#include "models/registry.h"

namespace forerun {

DecoderSpec read_mixtral(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
      "rope_theta": 1e6, "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2})");
  const DecoderConfig c = read_decoder_config(fields);
  const int window = fields.find("sliding_window") != nullptr ? fields.count("sliding_window") : 0;
  MoeConfig moe{read_routing(fields, "num_local_experts"),
                {.hidden = c.hidden, .intermediate = c.intermediate, .names = MlpNames::numbered()}};
  moe.routing.normalizes = true;
  const LlamaLayerConfig layer{.norm = c.norm,
                               .attention = read_gqa(fields, c, window),
                               .moe = moe,
                               .names = {.mlp = "block_sparse_moe"}};
  return decoder_of<LlamaLayer>(c, std::vector(c.num_layers, layer));
}

}  // namespace forerun
