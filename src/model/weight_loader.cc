#include "model/weight_loader.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"

namespace forerun {
namespace {

WeightSource pad_inputs(WeightSource source, const std::vector<int>& widths) {
  const int stored = source.inputs;
  const int padded = std::transform_reduce(widths.begin(), widths.end() - 1, widths.back(), std::plus(),
                                           [](int width) { return round_up(width, kStrideUnit); });
  if (padded == stored) return source;
  source.inputs = padded;
  source.read = [=, read = source.read](int first, int count, Bf16* rows) {
    std::vector<Bf16> values(std::size_t{1} * count * stored);
    read(first, count, values.data());
    std::fill_n(rows, std::size_t{1} * count * padded, Bf16{});
    const Bf16* from = values.data();
    for (int row = 0; row < count; ++row) {
      for (int start = 0; const int width : widths) {
        std::copy_n(from, width, rows + std::int64_t{row} * padded + start);
        from += width;
        start += round_up(width, kStrideUnit);
      }
    }
  };
  return source;
}

}  // namespace

Norm WeightLoader::norm(const std::string& module, int size) {
  return {vectors_.copy_of(tensors_.vector(module + ".weight", size)).data, layers_.config.norm_epsilon};
}

WeightSource WeightLoader::linear(const std::vector<Part>& parts, const std::vector<int>& inputs,
                                  bool biased) {
  WeightSource source{.inputs = std::reduce(inputs.begin(), inputs.end()), .precision = precision_};
  std::vector<std::pair<int, RowReader>> readers;
  for (const Part& part : parts) {
    readers.emplace_back(part.outputs, tensors_.matrix(part.module + ".weight", part.outputs, source.inputs));
    source.outputs += part.outputs;
    if (!biased) continue;
    const std::vector<float> bias = tensors_.vector(part.module + ".bias", part.outputs);
    source.bias.insert(source.bias.end(), bias.begin(), bias.end());
  }
  source.read = [readers = std::move(readers), width = source.inputs](int first, int count, Bf16* rows) {
    for (const auto& [outputs, read] : readers) {
      const int own = std::clamp(outputs - first, 0, count);
      if (own > 0) read(first, own, rows);
      rows += std::int64_t{own} * width;
      count -= own;
      first = std::max(first - outputs, 0);
    }
  };
  return pad_inputs(std::move(source), inputs);
}

WeightSource WeightLoader::fusion(const std::string& module, int outputs, int taps, int width) {
  WeightSource source = linear({{module, outputs}}, std::vector(taps, width));
  source.precision = Precision::kBf16;
  return source;
}

WeightSource WeightLoader::table(const std::string& module, int stored, int wanted, int width) {
  WeightSource source = linear({{module, stored}}, {width});
  source.outputs = wanted;
  if (wanted <= stored) return source;
  source.read = [=, read = source.read](int first, int count, Bf16* rows) {
    std::fill_n(rows, std::size_t{1} * count * width, Bf16{});
    if (first < stored) read(first, std::min(count, stored - first), rows);
  };
  return source;
}

void WeightLoader::keys_and_values(const std::string& prefix, const std::vector<int>& inputs,
                                   LayerWeights& layer) {
  const ModelConfig& config = layers_.config;
  const int width = config.heads.kv * config.heads.width;
  defer(layer.kv, linear({{prefix + "self_attn.k_proj", width}, {prefix + "self_attn.v_proj", width}}, inputs,
                         config.qkv_bias));
}

void WeightLoader::layer(const std::string& prefix, const std::vector<int>& attention_inputs,
                         LayerWeights& layer) {
  const ModelConfig& config = layers_.config;
  const int query_width = config.heads.queries * config.heads.width;
  const int kv_width = config.heads.kv * config.heads.width;
  const std::string attention = prefix + "self_attn.";
  const std::string mlp = prefix + "mlp.";
  layer.mlp_norm = norm(prefix + "post_attention_layernorm", config.hidden);
  if (config.head_norms) {
    layer.query_norm = norm(attention + "q_norm", config.heads.width);
    layer.key_norm = norm(attention + "k_norm", config.heads.width);
  }
  const std::vector<Part> qkv{{attention + "q_proj", query_width},
                              {attention + "k_proj", kv_width},
                              {attention + "v_proj", kv_width}};
  defer(layer.qkv, linear(qkv, attention_inputs, config.qkv_bias));
  defer(layer.output, linear({{attention + "o_proj", config.hidden}}, {query_width}, config.output_bias));
  WeightSource gate_up = linear({{mlp + "gate_proj", config.inner}, {mlp + "up_proj", config.inner}},
                                {config.hidden}, config.mlp_bias);
  gate_up.gated = true;
  defer(layer.gate_up, std::move(gate_up));
  defer(layer.down, linear({{mlp + "down_proj", config.hidden}}, {config.inner}, config.mlp_bias));
}

std::size_t WeightLoader::pack_all() {
  tensors_.account_for_the_rest();
  const Backend& backend = *layers_.backend;
  if (bytes_ > backend.free_memory()) {
    fail(
        "not enough memory: the weights take {}, and {} is free on the device \"{}\"; free some or use a "
        "smaller model",
        format_bytes(static_cast<double>(bytes_)), format_bytes(static_cast<double>(backend.free_memory())),
        backend.traits().name);
  }
  for (const auto& pack : deferred_) pack();
  return bytes_;
}

}  // namespace forerun
