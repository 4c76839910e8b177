// SmolLM3: Llama, without RoPE in every fourth layer.
#include <nlohmann/json.hpp>

#include "models/llama.h"
#include "models/registry.h"

namespace forerun {

DecoderSpec read_smollm3(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(
      R"({"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": true})");
  LlamaConfig c = read_llama_config(fields);
  const Json* rotates = fields.find("no_rope_layers");  // despite its name, 1 means RoPE
  if (rotates != nullptr && (!rotates->is_array() || std::ssize(*rotates) < c.num_layers))
    fields.refuse("no_rope_layers", "a list with 0 or 1 for each layer");
  const bool slides =
      fields.flag("use_sliding_window").value_or(false) && fields.find("sliding_window") != nullptr;
  const std::vector<std::string> types =
      read_layer_list(fields, "layer_types", c.num_layers, {"sliding_attention", "full_attention"});
  for (int i = 0; i < c.num_layers; ++i) {
    GqaConfig& attention = c.layers[i].attention;
    const bool is_nope =
        rotates != nullptr ? (*rotates)[i] == 0 : (i + 1) % fields.count("no_rope_layer_interval", 4) == 0;
    if (is_nope) attention.rope.disable();
    if (types.empty() ? slides && is_nope : types[i] == "sliding_attention")
      attention.window = fields.count("sliding_window");
  }
  return decoder_of<LlamaLayer>(c, c.layers);
}

}  // namespace forerun
