// Ministral is Mistral with a sliding window in only some layers. Ministral 3 is Mistral with YaRN, and with
// queries scaled by their position. Mistral 3 adds a vision tower to either of them, or to Mistral.
#include "models/llama.h"
#include "models/registry.h"

namespace forerun {

DecoderSpec read_ministral(const ConfigFields& given) {
  const ConfigFields fields =
      given.with_defaults(R"({"max_position_embeddings": 131072, "num_key_value_heads": 8})");
  LlamaConfig c{read_decoder_config(fields)};
  const int window = fields.is_null("sliding_window") ? 0 : fields.count("sliding_window", 4096);
  for (const bool slides : read_layer_types(fields, c.num_layers, "sliding_attention", c.num_layers + 1))
    c.add_layer(read_gqa(fields, c, slides ? window : 0));
  return decoder_of<LlamaLayer>(c, c.layers);
}

DecoderSpec read_ministral3(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
      "head_dim": 128, "num_key_value_heads": 8, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
      "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})");
  LlamaConfig c{read_decoder_config(fields)};
  GqaConfig attention =
      read_gqa(fields, c, fields.find("sliding_window") != nullptr ? fields.count("sliding_window") : 0);
  const Fields rope = rope_fields(fields, "full_attention");
  attention.temperature_beta = static_cast<float>(rope.number("llama_4_scaling_beta").value_or(0));
  attention.temperature_period = rope.count("original_max_position_embeddings", c.max_length);
  for (int i = 0; i < c.num_layers; ++i) c.add_layer(attention);
  return decoder_of<LlamaLayer>(c, c.layers);
}

// The fields of text_config have replaced the outer ones, model_type included.
DecoderSpec read_mistral3(const ConfigFields& given) {
  const std::string type = given.text("model_type").value_or("mistral");
  if (type != "mistral" && type != "mistral3" && type != "ministral" && type != "ministral3")
    given.refuse("model_type", "mistral, ministral or ministral3 in text_config");
  DecoderSpec spec = type == "ministral3"  ? read_ministral3(given)
                     : type == "ministral" ? read_ministral(given)
                                           : read_mistral(given);
  spec.config.is_trainable = false;
  return spec;
}

}  // namespace forerun
