// Llama, and Mistral, which is Llama with a sliding window.
#include "models/llama.h"

#include "models/registry.h"

namespace forerun {

DecoderSpec llama_decoder(const LlamaConfig& config) {
  DecoderSpec spec = decoder_of<LlamaLayer>(config, config.layers);
  spec.config.is_trainable = true;
  spec.make_mtp_layer = LlamaLayer::mtp_maker(config.layers.back());
  return spec;
}

LlamaConfig read_llama_config(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 2048})");
  LlamaConfig c{read_decoder_config(fields)};
  GqaConfig attention = read_gqa(fields, c);
  read_attention_bias(fields, attention);
  const MlpConfig mlp{
      .hidden = c.hidden, .intermediate = c.intermediate, .bias = fields.flag("mlp_bias").value_or(false)};
  c.layers.assign(c.num_layers, {c.norm, attention, mlp});
  return c;
}

DecoderSpec read_llama(const ConfigFields& given) { return llama_decoder(read_llama_config(given)); }

// SmolVLM's text model. The fields of text_config have replaced the outer ones, model_type included.
DecoderSpec read_idefics3(const ConfigFields& given) {
  const std::string type = given.text("model_type").value_or("llama");
  if (type != "llama" && type != "idefics3") given.refuse("model_type", "llama in text_config");
  DecoderSpec spec = read_llama(given);
  spec.config.is_trainable = false;
  return spec;
}

DecoderSpec read_mistral(const ConfigFields& given) {
  // Ministral 8B is published under Mistral's name. As in transformers, layer_types tells them apart.
  if (given.find("layer_types") != nullptr) return read_ministral(given);
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 131072})");
  LlamaConfig c{read_decoder_config(fields)};
  const int window = fields.is_null("sliding_window") ? 0 : fields.count("sliding_window", 4096);
  const GqaConfig attention = read_gqa(fields, c, window);
  for (int i = 0; i < c.num_layers; ++i) c.add_layer(attention);
  return llama_decoder(c);
}

}  // namespace forerun
