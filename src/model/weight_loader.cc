#include "model/weight_loader.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/fail.h"

namespace forerun {
namespace {

// The readers of matrices that lie one below the other.
template <class Reader>
class Stacked {
 public:
  void add(int rows, Reader read) { parts_.emplace_back(rows, std::move(read)); }

  // Calls visit(reader, its first row, its count, the rows before them) for each that has some of the rows.
  template <class Visit>
  void for_each(int first, int count, Visit visit) const {
    for (int done = 0; const auto& [rows, read] : parts_) {
      const int own = std::clamp(rows - first, 0, count - done);
      if (own > 0) visit(read, first, own, done);
      done += own;
      first = std::max(first - rows, 0);
    }
  }

 private:
  std::vector<std::pair<int, Reader>> parts_;
};

int padded_width(const std::vector<int>& widths) {
  return std::transform_reduce(widths.begin(), widths.end() - 1, widths.back(), std::plus(),
                               [](int width) { return round_up(width, kStrideUnit); });
}

WeightSource pad_inputs(WeightSource source, const std::vector<int>& widths) {
  const int stored = source.inputs;
  const int padded = padded_width(widths);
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

std::size_t bytes_of(std::initializer_list<const std::unique_ptr<Weight>*> weights) {
  std::size_t bytes = 0;
  for (const std::unique_ptr<Weight>* weight : weights) bytes += *weight ? (*weight)->bytes : 0;
  return bytes;
}

WeightLoader::WeightLoader(const Layers& layers, Tensors& tensors, Arena& vectors, Precision precision,
                           const Notify& notify)
    : layers_(layers),
      cut_(layers.shard ? layers.shard->cut(tensors, notify) : nullptr),
      tensors_(cut_ ? *cut_ : tensors),
      vectors_(vectors),
      precision_(precision) {}

const float* WeightLoader::vector(const std::string& name, int size) {
  return vectors_.copy_of(tensors_.vector(name, size)).data;
}

Norm WeightLoader::norm(const std::string& module, int size) {
  return {vector(module + ".weight", size), layers_.config.norm_epsilon};
}

Norm WeightLoader::shifted_norm(const std::string& module, int size) {
  Norm result = norm(module, size);
  if (has(module + ".bias")) result.shift = vector(module + ".bias", size);
  return result;
}

WeightSource WeightLoader::unrounded(const std::string& module, int outputs, int inputs) {
  return {.outputs = outputs, .inputs = inputs, .read = tensors_.matrix(module + ".weight", outputs, inputs)};
}

WeightSource WeightLoader::stack(const std::string& name, int groups, int outputs, int inputs) {
  return {.outputs = outputs,
          .inputs = inputs,
          .read = tensors_.stack(name, groups, outputs, inputs),
          .precision = precision_,
          .groups = groups};
}

std::optional<Precision> WeightLoader::bytes_to_keep(const std::vector<Part>& parts, int width,
                                                     bool is_padded) {
  std::set<Precision> formats;
  for (const Part& part : parts) formats.insert(tensors_.format_of(part.module + ".weight", width));
  const Precision stored = *formats.rbegin();
  if (stored == Precision::kBf16 || (precision_ != Precision::kBf16 && precision_ != stored))
    return std::nullopt;
  const bool keeps = formats.size() == 1 && !is_padded && !layers_.config.widens_bytes &&
                     (stored != Precision::kFp8 || layers_.backend->traits().has_fp8);
  has_widened_bytes_ |= !keeps && precision_ == Precision::kBf16;
  has_kept_bytes_ |= keeps;
  return keeps ? std::optional(stored) : std::nullopt;
}

WeightSource WeightLoader::linear(const std::vector<Part>& parts, const std::vector<int>& inputs,
                                  bool biased) {
  const int width = std::reduce(inputs.begin(), inputs.end());
  const std::optional<Precision> kept = bytes_to_keep(parts, width, padded_width(inputs) != width);
  WeightSource source{.inputs = width, .precision = kept.value_or(precision_)};
  Stacked<RowReader> values;
  Stacked<ByteReader> bytes;
  for (const Part& part : parts) {
    const std::string name = part.module + ".weight";
    kept ? bytes.add(part.outputs, tensors_.byte_rows(name, part.outputs, width))
         : values.add(part.outputs, tensors_.matrix(name, part.outputs, width));
    source.outputs += part.outputs;
    if (!biased) continue;
    const std::vector<float> bias = tensors_.vector(part.module + ".bias", part.outputs);
    source.bias.insert(source.bias.end(), bias.begin(), bias.end());
  }
  source.read = [values = std::move(values), width](int first, int count, Bf16* rows) {
    values.for_each(first, count, [&](const RowReader& read, int from, int own, std::int64_t done) {
      read(from, own, rows + done * width);
    });
  };
  if (!kept) return pad_inputs(std::move(source), inputs);
  source.read_bytes = [bytes = std::move(bytes), width, per_row = scales_in_row(source.precision, width)](
                          int first, int count, std::uint8_t* rows, float* scales) {
    bytes.for_each(first, count, [&](const ByteReader& read, int from, int own, std::int64_t done) {
      read(from, own, rows + done * width, scales + done * per_row);
    });
  };
  return source;
}

WeightSource WeightLoader::fusion(const std::string& module, int outputs, int taps, int width) {
  return pad_inputs(unrounded(module, outputs, taps * width), std::vector(taps, width));
}

WeightSource WeightLoader::table(const std::string& module, int stored, int wanted, int width) {
  WeightSource source = unrounded(module, stored, width);
  source.precision = precision_ == Precision::kFp8 ? Precision::kInt8 : precision_;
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
  if (config.latent) return;  // its keys have a weight of their own anyway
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
  layer.mlp_norm = shifted_norm(prefix + "post_attention_layernorm", config.hidden);
  if (config.layers[&layer - layers_.weights.data()].has_experts) {
    layer.experts = std::make_unique<Experts>(*this, config, prefix);
  } else {
    mlp(prefix + "mlp.", config.inner, layer.gate_up, layer.down);
  }
  if (config.latent) {
    const auto load = config.latent->output_groups > 0 ? load_window_attention : load_absorbed_attention;
    layer.latent = load(*this, config, *config.latent, attention);
    return;
  }
  if (config.head_norms) {
    layer.query_norm = norm(attention + "q_norm", config.heads.width);
    layer.key_norm = norm(attention + "k_norm", config.heads.width);
  }
  const std::vector<Part> qkv{{attention + "q_proj", query_width},
                              {attention + "k_proj", kv_width},
                              {attention + "v_proj", kv_width}};
  defer(layer.qkv, linear(qkv, attention_inputs, config.qkv_bias));
  defer(layer.output, linear({{attention + "o_proj", config.hidden}}, {query_width}, config.output_bias));
}

void WeightLoader::mlp(const std::string& prefix, int inner, std::unique_ptr<Weight>& gate_up,
                       std::unique_ptr<Weight>& down) {
  const ModelConfig& config = layers_.config;
  defer(gate_up, gated(linear({{prefix + "gate_proj", inner}, {prefix + "up_proj", inner}}, {config.hidden},
                              config.mlp_bias)));
  defer(down, linear({{prefix + "down_proj", config.hidden}}, {inner}, config.mlp_bias));
}

std::size_t WeightLoader::pack_all() {
  tensors_.account_for_the_rest();
  if (const std::size_t free = layers_.free_memory(); bytes_ > free) {
    fail(
        "not enough memory: the weights take {}, and {} is free on the device \"{}\"; free some or use a "
        "smaller model",
        format_bytes(static_cast<double>(bytes_)), format_bytes(static_cast<double>(free)),
        layers_.backend->traits().name);
  }
  for (const auto& pack : deferred_) pack();
  return bytes_;
}

}  // namespace forerun
