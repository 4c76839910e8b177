// Phi-3 and Phi-4: Llama with fused projections in its files, partial RoPE and LongRoPE.
#include "models/llama.h"
#include "models/registry.h"

namespace forerun {

DecoderSpec read_phi3(const ConfigFields& given) {
  const ConfigFields fields =
      given.with_defaults(R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5})");
  const DecoderConfig c = read_decoder_config(fields);
  const int window = fields.find("sliding_window") != nullptr ? fields.count("sliding_window") : 0;
  LlamaLayerConfig layer{
      .norm = c.norm,
      .attention = read_partial_gqa(fields, c, 1, window),
      .mlp = {.hidden = c.hidden, .intermediate = c.intermediate, .names = {"gate_up_proj", "gate_up_proj"}}};
  layer.attention.names.fused = "qkv_proj";
  return decoder_of<LlamaLayer>(c, std::vector(c.num_layers, layer));
}

}  // namespace forerun
