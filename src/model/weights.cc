#include "model/weights.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "base/fail.h"

namespace forerun {
namespace {

struct Part {
  std::string module;
  int outputs;
};

// Linear layers with the same inputs, stacked into one.
WeightSource stack(Tensors& tensors, const std::vector<Part>& parts, int inputs, bool biased) {
  WeightSource source{.inputs = inputs};
  std::vector<std::pair<int, RowReader>> readers;
  for (const Part& part : parts) {
    readers.emplace_back(part.outputs, tensors.matrix(part.module + ".weight", part.outputs, inputs));
    source.outputs += part.outputs;
    if (!biased) continue;
    const std::vector<float> bias = tensors.vector(part.module + ".bias", part.outputs);
    source.bias.insert(source.bias.end(), bias.begin(), bias.end());
  }
  source.read = [readers = std::move(readers), inputs](int first, int count, Bf16* rows) {
    for (const auto& [outputs, read] : readers) {
      const int own = std::clamp(outputs - first, 0, count);
      if (own > 0) read(first, own, rows);
      rows += std::int64_t{own} * inputs;
      count -= own;
      first = std::max(first - outputs, 0);
    }
  };
  return source;
}

bool same_values(const WeightSource& a, const WeightSource& b) {
  constexpr int kRows = 64;
  std::vector<Bf16> first(std::size_t{kRows} * a.inputs);
  std::vector<Bf16> second(first.size());
  for (int row = 0; row < a.outputs; row += kRows) {
    a.read(row, std::min(kRows, a.outputs - row), first.data());
    b.read(row, std::min(kRows, a.outputs - row), second.data());
    if (std::memcmp(first.data(), second.data(), first.size() * sizeof(Bf16)) != 0) return false;
  }
  return true;
}

// Reads the small tensors at once, and keeps the matrices for pack_all().
class Loader {
 public:
  Loader(Backend& backend, const ModelConfig& config, Tensors& tensors, Weights& weights)
      : backend_(backend), config_(config), tensors_(tensors), weights_(weights) {}

  Norm norm(const std::string& module, int size) {
    return {weights_.vectors.copy_of(tensors_.vector(module + ".weight", size)).data, config_.norm_epsilon};
  }

  void layer(const std::string& prefix, LayerWeights& layer) {
    const int hidden = config_.hidden;
    const int query_width = config_.heads.queries * config_.heads.width;
    const int kv_width = config_.heads.kv * config_.heads.width;
    const std::string attention = prefix + "self_attn.";
    const std::string mlp = prefix + "mlp.";
    layer.attention_norm = norm(prefix + "input_layernorm", hidden);
    layer.mlp_norm = norm(prefix + "post_attention_layernorm", hidden);
    if (config_.head_norms) {
      layer.query_norm = norm(attention + "q_norm", config_.heads.width);
      layer.key_norm = norm(attention + "k_norm", config_.heads.width);
    }
    const std::vector<Part> qkv{{attention + "q_proj", query_width},
                                {attention + "k_proj", kv_width},
                                {attention + "v_proj", kv_width}};
    defer(layer.qkv, stack(tensors_, qkv, hidden, config_.qkv_bias));
    defer(layer.output, stack(tensors_, {{attention + "o_proj", hidden}}, query_width, config_.output_bias));
    WeightSource gate_up =
        stack(tensors_, {{mlp + "gate_proj", config_.inner}, {mlp + "up_proj", config_.inner}}, hidden,
              config_.mlp_bias);
    gate_up.gated = true;
    defer(layer.gate_up, std::move(gate_up));
    defer(layer.down, stack(tensors_, {{mlp + "down_proj", hidden}}, config_.inner, config_.mlp_bias));
  }

  void embedding_and_head(const Notify& notify) {
    const auto table = [&](const char* module) {
      return stack(tensors_, {{module, config_.vocabulary}}, config_.hidden, false);
    };
    const bool has_head = tensors_.has("lm_head.weight");
    if (!has_head && !config_.tied_head) {
      fail(
          "the weights lack lm_head.weight, and tie_word_embeddings in config.json is not true; fetch both "
          "again");
    }
    const bool only_head = config_.tied_head && has_head && !tensors_.has("model.embed_tokens.weight");
    WeightSource embedding = table(only_head ? "lm_head" : "model.embed_tokens");
    if (has_head && !only_head) {
      WeightSource head = table("lm_head");
      if (!config_.tied_head || !same_values(embedding, head)) {
        if (config_.tied_head)
          notify("config.json ties the embeddings, but lm_head.weight differs from them, so it is used");
        defer(weights_.head, std::move(head));
      }
    }
    defer(weights_.embedding, std::move(embedding));
  }

  void pack_all() {
    if (bytes_ > backend_.free_memory()) {
      fail(
          "not enough memory: the weights take {}, and {} is free on the device \"{}\"; free some or use a "
          "smaller model",
          format_bytes(static_cast<double>(bytes_)),
          format_bytes(static_cast<double>(backend_.free_memory())), backend_.traits().name);
    }
    for (const auto& pack : deferred_) pack();
    if (!weights_.head) weights_.head = weights_.embedding;
  }

 private:
  template <class Handle>
  void defer(Handle& handle, WeightSource source) {
    bytes_ += sizeof(Bf16) * source.outputs * source.inputs;
    deferred_.emplace_back([this, &handle, source = std::move(source)] { handle = backend_.pack(source); });
  }

  Backend& backend_;
  const ModelConfig& config_;
  Tensors& tensors_;
  Weights& weights_;
  std::vector<std::function<void()>> deferred_;
  std::size_t bytes_ = 0;
};

}  // namespace

Weights load_weights(Backend& backend, const ModelConfig& config, Tensors& tensors, const Notify& notify) {
  Weights weights{.vectors = Arena(backend), .layers = std::vector<LayerWeights>(config.layers.size())};
  Loader loader(backend, config, tensors, weights);
  loader.embedding_and_head(notify);
  for (std::size_t i = 0; i < config.layers.size(); ++i)
    loader.layer(fmt::format("model.layers.{}.", i), weights.layers[i]);
  weights.final_norm = loader.norm("model.norm", config.hidden);
  for (const Rope& rope : config.ropes)
    weights.frequencies.push_back(weights.vectors.copy_of(rope.frequencies));
  tensors.account_for_the_rest();
  loader.pack_all();
  return weights;
}

}  // namespace forerun
