// The WeightLoader's calls that know the tensors of a layer.
#include <cmath>

#include "layers/weight_loader.h"

namespace forerun {
namespace {

// RoPE pairs element i of a head with i + width / 2. Where a checkpoint turns only its first elements, and
// pairs them among themselves, they are moved to such places: in queries and keys alike, which changes no
// score.
struct HeadOrder {
  int width;
  int rotated;

  int stored(int element) const {
    const int pair = element % (width / 2);
    const int half = element / (width / 2);
    return pair < rotated / 2 ? half * rotated / 2 + pair : rotated / 2 + half * (width - rotated) / 2 + pair;
  }

  // For heads that lie `stride` apart.
  std::function<int(int)> rows(int stride) const {
    if (rotated == width && stride == width) return {};
    return [*this, stride](int row) { return row / width * stride + stored(row % width); };
  }
};

HeadOrder order_of(const ModelConfig& config, Heads heads) {
  return {heads.width, config.rotated_width > 0 ? config.rotated_width : heads.width};
}

std::vector<WeightLoader::Part> key_and_value(const ModelConfig& config, const LayerConfig& layer,
                                              const std::string& name) {
  const Heads heads = config.heads_of(layer);
  const int width = heads.kv * heads.width;
  return {{name + "k_proj", width, width, order_of(config, heads).rows(heads.width)},
          {name + (layer.keys_are_values ? "k_proj" : "v_proj"), width}};
}

}  // namespace

void WeightLoader::keys_and_values(int index, const std::string& prefix, const std::vector<int>& inputs) {
  const ModelConfig& config = layers_.config;
  if (config.latent) return;  // its keys have a weight of their own anyway
  defer(layers_.weights[index].kv,
        linear(key_and_value(config, config.layers[index], prefix + "self_attn."), inputs, config.qkv_bias));
}

void WeightLoader::layer(int index, const std::string& prefix, const std::vector<int>& attention_inputs) {
  const ModelConfig& config = layers_.config;
  LayerWeights& layer = layers_.weights[index];
  layer.mlp_norm = shifted_norm(prefix + "post_attention_layernorm", config.hidden);
  if (config.layers[index].has_experts) {
    layer.experts = std::make_unique<Experts>(*this, config, prefix);
  } else {
    mlp(prefix + "mlp.", config.inner, layer.gate_up, layer.down);
  }
  if (config.layers[index].is_recurrent) {
    const int all = config.recurrent.key_heads;
    layer.recurrent = std::make_unique<DeltaNet>(
        *this, config, layers_.shard ? layers_.shard->recurrent_keys : Slice{0, all, all},
        prefix + "linear_attn.");
  } else if (config.latent) {
    const auto load = config.latent->output_groups > 0 ? load_window_attention : load_absorbed_attention;
    layer.latent = load(*this, config, *config.latent, prefix + "self_attn.");
  } else {
    attention(index, prefix + "self_attn.", attention_inputs);
  }
}

void WeightLoader::attention(int index, const std::string& name, const std::vector<int>& inputs) {
  const ModelConfig& config = layers_.config;
  const LayerConfig& own = config.layers[index];
  LayerWeights& layer = layers_.weights[index];
  const Heads heads = config.heads_of(own);
  const HeadOrder order = order_of(config, heads);
  const auto head_norm = [&](const char* module, float gain) {
    const std::vector<float> stored = tensors_.vector(name + module + ".weight", heads.width);
    std::vector<float> scale(heads.width);
    for (int i = 0; i < heads.width; ++i) scale[i] = (stored[order.stored(i)] + config.norm_offset) * gain;
    return Norm{keep(scale), config.norm_epsilon};
  };
  if (config.head_norms)
    layer.query_norm =
        head_norm("q_norm", config.scales_scores ? 1 : std::sqrt(static_cast<float>(heads.width)));
  if (config.head_norms && own.has_kv) layer.key_norm = head_norm("k_norm", 1);
  if (config.value_norms) layer.value_norm = {keep(std::vector(heads.width, 1.0F)), config.norm_epsilon};
  if (config.has_sinks) layer.sinks = vector(name + "sinks", heads.queries);

  // A head's gates follow its query.
  const int width = heads.queries * heads.width;
  const int parts = config.gates_attention ? 2 : 1;
  std::vector<Part> qkv{{name + "q_proj", width, parts * width, order.rows(parts * heads.width)}};
  if (own.has_kv) std::ranges::move(key_and_value(config, own, name), std::back_inserter(qkv));
  if (config.gates_attention)
    qkv.push_back({name + "q_proj", width, 2 * width,
                   [heads](int row) { return row + (row / heads.width + 1) * heads.width; }});
  defer(layer.qkv, linear(qkv, inputs, config.qkv_bias));
  defer(layer.output, linear({{name + "o_proj", config.hidden}}, {width}, config.output_bias));
}

void WeightLoader::mlp(const std::string& prefix, int inner, std::unique_ptr<Weight>& gate_up,
                       std::unique_ptr<Weight>& down) {
  const ModelConfig& config = layers_.config;
  defer(gate_up, gated(linear({{prefix + "gate_proj", inner}, {prefix + "up_proj", inner}}, {config.hidden},
                              config.mlp_bias),
                       config.gate));
  defer(down, linear({{prefix + "down_proj", config.hidden}}, {inner}, config.mlp_bias));
}

}  // namespace forerun
