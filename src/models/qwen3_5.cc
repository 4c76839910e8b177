// Qwen3.5: gated delta nets in most layers, and gated attention in the others.
#include <nlohmann/json.hpp>

#include "models/families.h"

namespace forerun {

void read_qwen3_5(const Fields& fields, ModelConfig& config) {
  config.head_norms = config.gates_attention = true;
  config.norm_offset = 1;
  read_attention_bias(fields, config);
  config.announces_mtp = fields.integer("mtp_num_hidden_layers").value_or(0) > 0;
  config.rotated_width = static_cast<int>(config.heads.width * rotated_share(fields).value_or(0.25));
  if (config.rotated_width < 2 || config.rotated_width > config.heads.width || config.rotated_width % 2 != 0)
    fields.refuse("partial_rotary_factor", "an even number's share of head_dim");

  DeltaShape& shape = config.recurrent = {size_of(fields, "linear_num_key_heads", 128, 16),
                                          size_of(fields, "linear_num_value_heads", 128, 32),
                                          size_of(fields, "linear_key_head_dim", kWidestDeltaKey, 128),
                                          size_of(fields, "linear_value_head_dim", 256, 128),
                                          size_of(fields, "linear_conv_kernel_dim", kMaxTaps, 4)};
  if (shape.value_heads % shape.key_heads != 0)
    fields.refuse("linear_num_value_heads", "a multiple of linear_num_key_heads");
  if (shape.key_width % 2 != 0) fields.refuse("linear_key_head_dim", "even");
  if (shape.taps < 2) fields.refuse("linear_conv_kernel_dim", "at least 2");
  size_of(fields, "num_hidden_layers", INT_MAX / shape.state_floats());
  const std::vector<bool> recurs =
      layers_of_type(fields, config, "linear_attention", fields.count("full_attention_interval", 4));
  for (std::size_t i = 0; i < recurs.size(); ++i) config.layers[i].is_recurrent = recurs[i];
}

const char kQwen35ExpertDefaults[] = R"({"intermediate_size": 1024})";

void read_qwen3_5_experts(const Fields& fields, ModelConfig& config) {
  read_qwen3_5(fields, config);
  config.experts = {.routing = read_choice(fields, "num_experts", 256, 8),
                    .inner = size_of(fields, "moe_intermediate_size", kMaxWidth / 64, 512),
                    .shared_inner = size_of(fields, "shared_expert_intermediate_size", kMaxWidth, 512),
                    .names = {.shared = "mlp.shared_expert.", .shared_gate = "mlp.shared_expert_gate"}};
  config.experts.routing.normalizes = true;
  for (LayerConfig& layer : config.layers) layer.has_experts = true;
}

}  // namespace forerun
