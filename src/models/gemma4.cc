// Gemma 4: norms after both halves of a layer, heads that differ by layer, layers that read an earlier one's
// KV, experts beside the MLP, and an input of its own for each layer.
#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "layers/weight_loader.h"
#include "models/families.h"

namespace forerun {
namespace {

class GemmaWiring final : public Wiring {
 public:
  GemmaWiring(WeightLoader& loader, Layers& layers, const GemmaWiring* original, int input_width,
              int input_tokens);

  std::vector<Matrix> make_scratch(Arena& arena, const Layers& layers, int rows) const override;
  void run(const Layers& layers, int index, Matrix stream, const Batch& batch, const Caches& caches,
           const LayerMemory& memory) const override;
  std::size_t pass_bytes() const override;

 private:
  enum Scratch { kBranch, kMixture, kRouted, kLookedUp, kProjected, kGates, kInput };

  struct Own {
    Norm after_attention;
    Norm after_mlp;
    float scalar = 1;
    // With experts.
    Norm after_dense;
    Norm before_router;
    Norm before_experts;
    Norm after_experts;
    // With an input for each layer.
    std::unique_ptr<Weight> input_gate;
    std::unique_ptr<Weight> input_output;
    Norm after_input;
  };

  void load_layer(WeightLoader& loader, Layers& layers, int index);
  void add_experts(const Layers& layers, int index, Matrix stream, const Batch& batch,
                   const LayerMemory& memory) const;

  int input_width_;
  std::vector<Own> own_;
  std::shared_ptr<Weight> input_table_;
  std::unique_ptr<Weight> input_projection_;
  Norm input_norm_;
};

GemmaWiring::GemmaWiring(WeightLoader& loader, Layers& layers, const GemmaWiring* original, int input_width,
                         int input_tokens)
    : input_width_(input_width), own_(layers.weights.size()) {
  const ModelConfig& config = layers.config;
  for (int i = 0; i < std::ssize(own_); ++i) load_layer(loader, layers, i);
  if (input_width == 0) return;
  const int all = input_width * static_cast<int>(own_.size());
  if (original != nullptr) {
    input_table_ = original->input_table_;
  } else {
    loader.defer(input_table_,
                 loader.table("model.embed_tokens_per_layer", input_tokens, config.vocabulary, all));
  }
  loader.defer(input_projection_,
               loader.linear({{"model.per_layer_model_projection", all}}, {config.hidden}));
  input_norm_ = loader.norm("model.per_layer_projection_norm", input_width);
  // In place of dividing the projection by its root.
  input_norm_.epsilon *= static_cast<float>(config.hidden);
}

void GemmaWiring::load_layer(WeightLoader& loader, Layers& layers, int index) {
  const ModelConfig& config = layers.config;
  const LayerConfig& shape = config.layers[index];
  const std::string prefix = fmt::format("model.layers.{}.", index);
  const auto norm = [&](const char* module) { return loader.norm(prefix + module, config.hidden); };
  LayerWeights& layer = layers.weights[index];
  Own& own = own_[index];
  layer.attention_norm = norm("input_layernorm");
  loader.attention(index, prefix + "self_attn.", {config.hidden});
  for (const char* unused : {"self_attn.k_", "self_attn.v_"}) {
    if (!shape.has_kv) loader.set_aside(prefix + unused);
  }
  own.after_attention = norm("post_attention_layernorm");
  layer.mlp_norm = norm("pre_feedforward_layernorm");
  loader.mlp(prefix + "mlp.", config.inner * shape.inner_factor, layer.gate_up, layer.down);
  own.after_mlp = norm("post_feedforward_layernorm");
  own.scalar = loader.array(prefix + "layer_scalar", {1})[0];
  if (shape.has_experts) {
    layer.experts = std::make_unique<Experts>(loader, config, prefix);
    own.after_dense = norm("post_feedforward_layernorm_1");
    own.before_experts = norm("pre_feedforward_layernorm_2");
    own.after_experts = norm("post_feedforward_layernorm_2");
    std::vector<float> scale = loader.array(prefix + "router.scale", {config.hidden});
    for (float& value : scale) value /= std::sqrt(static_cast<float>(config.hidden));
    own.before_router = {loader.keep(scale), config.norm_epsilon};
  }
  if (input_width_ == 0) return;
  loader.defer(own.input_gate,
               loader.linear({{prefix + "per_layer_input_gate", input_width_}}, {config.hidden}));
  loader.defer(own.input_output,
               loader.linear({{prefix + "per_layer_projection", config.hidden}}, {input_width_}));
  own.after_input = norm("post_per_layer_input_norm");
}

std::vector<Matrix> GemmaWiring::make_scratch(Arena& arena, const Layers& layers, int rows) const {
  const DType activations = layers.backend->traits().activations;
  const int hidden = layers.config.hidden;
  const int mixed = layers.config.expert_parameters() > 0 ? hidden : 0;
  const int all = input_width_ * static_cast<int>(own_.size());
  return {arena.matrix(DType::kF32, rows, hidden),      arena.matrix(DType::kF32, rows, mixed),
          arena.matrix(activations, rows, mixed),       arena.matrix(DType::kF32, rows, all),
          arena.matrix(DType::kF32, rows, all),         arena.matrix(DType::kF32, rows, input_width_),
          arena.matrix(activations, rows, input_width_)};
}

void GemmaWiring::run(const Layers& layers, int index, Matrix stream, const Batch& batch,
                      const Caches& caches, const LayerMemory& memory) const {
  Backend& ops = *layers.backend;
  const Own& own = own_[index];
  const auto scratch = [&](Scratch which) { return memory.scratch[which].first(stream.rows); };
  const Matrix normed = memory.normed.first(stream.rows);
  const Matrix branch = scratch(kBranch);
  const auto add_branch = [&](Norm norm, float scalar) {
    ops.enqueue(RmsNormOp{branch, norm, branch});
    ops.enqueue(ScaleAddOp{branch, scalar, stream, scalar});
  };
  if (index == 0 && input_table_) {
    ops.enqueue(EmbedOp{*input_table_, batch.rows, scratch(kLookedUp)});
    ops.enqueue(CopyRowsOp{stream, normed});
    ops.enqueue(MatmulOp{normed, *input_projection_, scratch(kProjected)});
  }

  layers.attend(index, layers.attention_input(index, stream, memory, {}), batch, batch, caches, memory,
                branch, Write::kStore);
  add_branch(own.after_attention, 1);
  ops.enqueue(RmsNormOp{stream, layers.weights[index].mlp_norm, normed});
  layers.feed_forward(index, normed, memory, branch, Write::kStore);
  if (layers.weights[index].experts) add_experts(layers, index, stream, batch, memory);
  add_branch(own.after_mlp, input_table_ ? 1 : own.scalar);
  if (!input_table_) return;

  ops.enqueue(CopyRowsOp{stream, normed});
  ops.enqueue(MatmulOp{normed, *own.input_gate, scratch(kGates)});
  ops.enqueue(PerLayerInputOp{scratch(kGates), scratch(kLookedUp), scratch(kProjected), index * input_width_,
                              input_norm_.scale, input_norm_.epsilon, scratch(kInput)});
  ops.enqueue(MatmulOp{scratch(kInput), *own.input_output, branch});
  add_branch(own.after_input, own.scalar);
}

void GemmaWiring::add_experts(const Layers& layers, int index, Matrix stream, const Batch& batch,
                              const LayerMemory& memory) const {
  Backend& ops = *layers.backend;
  const Own& own = own_[index];
  const Matrix normed = memory.normed.first(stream.rows);
  const Matrix branch = memory.scratch[kBranch].first(stream.rows);
  const Matrix mixture = memory.scratch[kMixture].first(stream.rows);
  const Matrix routed = memory.scratch[kRouted].first(stream.rows);
  ops.enqueue(RmsNormOp{stream, own.before_router, routed});
  ops.enqueue(RmsNormOp{stream, own.before_experts, normed});
  ops.enqueue(ZeroOp{mixture});
  layers.mix_experts(index, {normed, routed}, batch, memory, mixture);
  ops.enqueue(RmsNormOp{branch, own.after_dense, branch});
  ops.enqueue(RmsNormOp{mixture, own.after_experts, mixture});
  ops.enqueue(ScaleAddOp{mixture, 1, branch, 1});
}

std::size_t GemmaWiring::pass_bytes() const {
  std::size_t bytes = bytes_of({&input_projection_});
  for (const Own& own : own_) bytes += bytes_of({&own.input_gate, &own.input_output});
  return bytes;
}

void read_own_heads(const Fields& fields, const char* kv_key, const char* width_key, int width,
                    const ModelConfig& config, LayerConfig& layer) {
  layer.kv_heads = fields.count(kv_key, config.heads.kv);
  layer.head_width = size_of(fields, width_key, 1024, width);
  if (config.heads.queries % layer.kv_heads != 0) fields.refuse(kv_key, "a divisor of num_attention_heads");
  if (layer.head_width % 2 != 0) fields.refuse(width_key, "even");
}

// Older configs give the full layers' heads once, and newer ones by layer.
void read_heads_by_layer(const Fields& fields, ModelConfig& config) {
  const std::optional<Fields> listed = fields.object("per_layer_config");
  for (LayerConfig& layer : config.layers) {
    if (listed || layer.window > 0) continue;
    read_own_heads(fields, layer.keys_are_values ? "num_global_key_value_heads" : "num_key_value_heads",
                   "global_head_dim", 512, config, layer);
  }
  if (!listed) return;
  for (const auto& [key, value] : listed->json().items()) {
    std::size_t index = config.layers.size();
    std::from_chars(key.data(), key.data() + key.size(), index);
    const std::optional<Fields> own = listed->object(key);
    if (index >= config.layers.size() || !own ||
        value.size() > value.count("head_dim") + value.count("num_key_value_heads"))
      listed->refuse(key, "a layer's head_dim and num_key_value_heads");
    read_own_heads(*own, "num_key_value_heads", "head_dim", config.heads.width, config, config.layers[index]);
  }
}

// The last layers read the KV of the last one before them that has the same window.
void read_shared_kv(const Fields& fields, ModelConfig& config) {
  const auto count = static_cast<int>(config.layers.size());
  const int first = count - fields.integer("num_kv_shared_layers").value_or(0);
  if (first < 0 || first > count) fields.refuse("num_kv_shared_layers", "from 0 to num_hidden_layers");
  for (int i = first; i < count; ++i) {
    LayerConfig& layer = config.layers[i];
    layer.has_kv = false;
    for (int source = 0; source < first; ++source) {
      if (config.layers[source].window == layer.window) layer.kv_from = source;
    }
    if (first == 0) continue;  // a drafter, which reads its target's
    if (layer.kv_from < 0 || config.heads_of(layer) != config.heads_of(config.layers[layer.kv_from]))
      fields.refuse("num_kv_shared_layers", "so few that an earlier layer of each kind has KV");
    if (fields.flag("use_double_wide_mlp").value_or(false)) layer.inner_factor = 2;
  }
}

void read_gemma(const Fields& fields, int usual_window, int usual_input_width, ModelConfig& config) {
  if (fields.text("hidden_activation").value_or("gelu_pytorch_tanh") != "gelu_pytorch_tanh")
    fields.refuse("hidden_activation", "gelu_pytorch_tanh");
  if (fields.text("use_bidirectional_attention") == "all")
    fields.refuse("use_bidirectional_attention", "null or vision");
  config.gate = kGeluGate;
  config.head_norms = config.value_norms = true;
  config.scales_scores = false;
  read_attention_bias(fields, config);
  config.gains.embedding = std::sqrt(static_cast<float>(config.hidden));
  if (fields.find("final_logit_softcapping") != nullptr)
    config.logit_cap = static_cast<float>(fields.positive("final_logit_softcapping"));

  const bool has_experts = fields.flag("enable_moe_block").value_or(false);
  const std::vector<bool> slides = layers_of_type(fields, config, "sliding_attention", 6);
  for (std::size_t i = 0; i < slides.size(); ++i) {
    const int window = slides[i] && i + 1 < slides.size() ? fields.count("sliding_window", usual_window) : 0;
    config.layers[i] = {.window = window,
                        .has_experts = has_experts,
                        .keys_are_values = window == 0 && fields.flag("attention_k_eq_v").value_or(false)};
  }
  read_heads_by_layer(fields, config);
  read_shared_kv(fields, config);
  if (has_experts) {
    config.experts = {
        .routing = {.experts = size_of(fields, "num_experts", kMaxExperts), .normalizes = true},
        .inner = size_of(fields, "moe_intermediate_size", kMaxWidth / 64),
        .is_beside_mlp = true,
        .names = {.router = "router.proj", .experts = "experts.", .gains = "router.per_expert_scale"}};
    config.experts.routing.top_k =
        size_of(fields, "top_k_experts", std::min(config.experts.routing.experts, 64));
  }

  const char* input_key = "hidden_size_per_layer_input";
  const bool has_inputs =
      !fields.is_null(input_key) && fields.integer(input_key).value_or(usual_input_width) != 0;
  const int width = has_inputs ? size_of(fields, input_key, 1024, usual_input_width) : 0;
  const int tokens = width == 0 ? 0 : fields.count("vocab_size_per_layer_input", 262'144);
  config.wire = [=](WeightLoader& loader, Layers& layers, const Wiring* original) {
    return std::make_unique<GemmaWiring>(loader, layers, static_cast<const GemmaWiring*>(original), width,
                                         tokens);
  };
}

}  // namespace

const char kGemma4Defaults[] = R"({"tie_word_embeddings": true, "rope_parameters": {
  "sliding_attention": {"rope_theta": 1e4},
  "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})";

void read_gemma4(const Fields& fields, ModelConfig& config) { read_gemma(fields, 512, 256, config); }
void read_gemma4_unified(const Fields& fields, ModelConfig& config) { read_gemma(fields, 1024, 0, config); }

}  // namespace forerun
