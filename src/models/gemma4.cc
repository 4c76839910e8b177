// Gemma 4: a norm before and after each sublayer, wider heads in the full-attention layers, last layers that
// share an earlier one's KV, experts beside the MLP, and per-layer embeddings.
#include "models/gemma4.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "models/registry.h"
#include "models/sandwich_norm_layer.h"

namespace forerun {
namespace {

// The MoE block, which runs beside the dense MLP. Each of the two has a norm on its output.
struct Gemma4Experts {
  Moe moe;
  RmsNorm after_mlp, before_experts, after_experts;
  Norm router_norm;
  Scratch<Matrix> router_input, mixture;

  Gemma4Experts(const Builder& b, const NormConfig& norm, const MoeConfig& config)
      : moe(b, config),
        after_mlp(b / "post_feedforward_layernorm_1", norm),
        before_experts(b / "pre_feedforward_layernorm_2", norm),
        after_experts(b / "post_feedforward_layernorm_2", norm),
        router_input(b.activations("router input", norm.size)),
        mixture(b.f32("mixture", norm.size)) {
    b.on_load([this, b, norm](WeightLoader& loader) {
      std::vector<float> scale = loader.array(b.name("router.scale"), {norm.size});
      for (float& value : scale) value /= std::sqrt(static_cast<float>(norm.size));
      router_norm = {loader.upload(scale).data, norm.epsilon};
    });
  }

  // `branch` holds the MLP's output. It gets the sum of the MLP's and the experts' normed outputs.
  void add_to_branch(const Forward& f, Matrix residual, Matrix branch) const {
    const Matrix routed = f[router_input].first(residual.rows);
    const Matrix sum = f[mixture].first(residual.rows);
    f.enqueue(RmsNormOp{residual, router_norm, routed});
    const Matrix normed = before_experts(f, residual);
    f.enqueue(ZeroOp{sum});
    moe.add_routed(f, normed, routed, sum);
    after_mlp.in_place(f, branch);
    after_experts.in_place(f, sum);
    f.enqueue(ScaleAddOp{sum, 1, branch, 1});
  }
};

// The per-layer embeddings of a pipeline stage's layers, widened to whole super-blocks of a quantised table.
Slice columns_of_stage(const BuildOptions& options, const Gemma4Config& c) {
  const int all = c.num_layers * c.input_width;
  const int first = options.first_layer * c.input_width / kSuperBlock * kSuperBlock;
  const int end = round_up(std::min(options.end_layer, c.num_layers) * c.input_width, kSuperBlock);
  return {first, std::min(end, all) - first, all};
}

// Per-layer embeddings: each layer gets an input of its own, from a second table and from a projection of the
// token's embedding. Both are computed once, for all layers.
struct PerLayerEmbeddings {
  int width;
  int first_layer;
  Slice columns;  // of the table
  Embedding table;
  Linear projection;
  Norm norm;
  Scratch<Matrix> residual_copy, looked_up, projected, gates, gated;

  PerLayerEmbeddings(const Builder& b, const Gemma4Config& c)
      : width(c.input_width),
        first_layer(b.options().first_layer),
        columns(columns_of_stage(b.options(), c)),
        table(b, "embed_tokens_per_layer", c.input_vocabulary, c.vocabulary, columns),
        projection(b, "per_layer_model_projection", c.num_layers * width, c.hidden),
        residual_copy(b.activations("normed", c.hidden)),
        looked_up(b.f32("per-layer table", c.num_layers * width)),
        projected(b.f32("per-layer projection", c.num_layers * width)),
        gates(b.f32("per-layer gates", width)),
        gated(b.activations("per-layer input", width)) {
    // Scaling epsilon by `hidden` is the same as dividing the projection by sqrt(hidden) before the norm.
    b.on_load([this, b, epsilon = c.norm.epsilon * static_cast<float>(c.hidden)](WeightLoader& loader) {
      norm = {loader.vector(b.name("per_layer_projection_norm.weight"), width), epsilon};
    });
  }

  Matrix as_matmul_input(const Forward& f, Matrix residual) const {
    f.enqueue(CopyRowsOp{residual, f[residual_copy].first(residual.rows)});
    return f[residual_copy].first(residual.rows);
  }

  void compute(const Forward& f, Matrix embedded) const {
    table(f, f[looked_up].columns(columns.first, columns.count));
    projection(f, as_matmul_input(f, embedded), f[projected]);
  }
};

// A layer's third sublayer, in which the residual stream gates the layer's own embedding.
struct PerLayerInput {
  std::shared_ptr<const PerLayerEmbeddings> all;
  int layer;
  Linear gate, projection;
  RmsNorm after;

  PerLayerInput(const Builder& b, const NormConfig& norm, std::shared_ptr<const PerLayerEmbeddings> shared,
                int index)
      : all(std::move(shared)),
        layer(index),
        gate(b, "per_layer_input_gate", all->width, norm.size),
        projection(b, "per_layer_projection", norm.size, all->width),
        after(b / "post_per_layer_input_norm", norm) {}

  void operator()(const Forward& f, Matrix residual, Matrix branch) const {
    const Matrix gates = gate(f, all->as_matmul_input(f, residual), f[all->gates]);
    const Matrix gated = f[all->gated].first(residual.rows);
    f.enqueue(PerLayerInputOp{gates, f[all->looked_up], f[all->projected], layer * all->width,
                              all->norm.scale, all->norm.epsilon, gated});
    projection(f, gated, store_in(branch));
  }
};

struct Gemma4Layer final : SandwichNormLayer {
  std::unique_ptr<Gemma4Experts> experts;
  std::unique_ptr<PerLayerInput> input;
  float scalar = 1;  // multiplies the layer's whole output

  Gemma4Layer(const Builder& b, const Gemma4LayerConfig& c)
      : SandwichNormLayer(b, c.norm, c.attention, c.mlp),
        experts(c.moe ? std::make_unique<Gemma4Experts>(b, c.norm, *c.moe) : nullptr) {
    b.on_load([this, b](WeightLoader& loader) { scalar = loader.array(b.name("layer_scalar"), {1})[0]; });
  }

  void attend(const Forward& f, Matrix residual) const override {
    if (input && input->layer == input->all->first_layer) input->all->compute(f, f.embedded);
    attention(f, before_attention(f, residual), store_in(branch(f, residual)));
    if (f.only_fills_caches) return;
    add_branch(f, after_attention, residual, 1);
    // The per-layer inputs are indexed by the batch's rows, so such a layer cannot leave any row out.
    if (!input) return;
    add_mlp(f, residual, 1);
    (*input)(f, residual, branch(f, residual));
    add_branch(f, input->after, residual, scalar);
  }

  void feed_forward(const Forward& f, Matrix residual) const override {
    if (!input) add_mlp(f, residual, scalar);
  }

  void add_mlp(const Forward& f, Matrix residual, float scale) const {
    mlp(f, before_mlp(f, residual), store_in(branch(f, residual)));
    if (experts) experts->add_to_branch(f, residual, branch(f, residual));
    add_branch(f, after_mlp, residual, scale);
  }
};

void override_heads(const Fields& fields, const char* kv_key, const char* width_key, int width,
                    Heads& heads) {
  heads.kv = fields.count(kv_key, heads.kv);
  heads.head_dim = read_size(fields, width_key, 1024, width);
  if (heads.queries % heads.kv != 0) fields.refuse(kv_key, "a divisor of num_attention_heads");
  if (heads.head_dim % 2 != 0) fields.refuse(width_key, "even");
}

// Older configs give the full-attention layers' heads once, and newer ones list them by layer.
void read_heads_by_layer(const Fields& fields, std::vector<Gemma4LayerConfig>& layers) {
  const std::optional<Fields> listed = fields.object("per_layer_config");
  if (!listed) {
    for (Gemma4LayerConfig& layer : layers) {
      const char* kv_key =
          layer.attention.keys_are_values ? "num_global_key_value_heads" : "num_key_value_heads";
      if (layer.attention.window == 0)
        override_heads(fields, kv_key, "global_head_dim", 512, layer.attention.heads);
    }
    return;
  }
  for (const auto& [key, value] : listed->json().items()) {
    std::size_t index = layers.size();
    std::from_chars(key.data(), key.data() + key.size(), index);
    const std::optional<Fields> own = listed->object(key);
    if (index >= layers.size() || !own ||
        value.size() > value.count("head_dim") + value.count("num_key_value_heads"))
      listed->refuse(key, "a layer's head_dim and num_key_value_heads");
    Heads& heads = layers[index].attention.heads;
    override_heads(*own, "num_key_value_heads", "head_dim", heads.head_dim, heads);
  }
}

// Each of the last num_kv_shared_layers reads the KV of the last layer before them that has the same window.
void read_shared_kv(const Fields& fields, Gemma4Config& c) {
  const int first = c.num_layers - fields.integer("num_kv_shared_layers").value_or(0);
  if (first < 0 || first > c.num_layers) fields.refuse("num_kv_shared_layers", "from 0 to num_hidden_layers");
  c.lacks_kv = first == 0;
  for (int i = first; i < c.num_layers && !c.lacks_kv; ++i) {
    Gemma4LayerConfig& layer = c.layers[i];
    for (int source = 0; source < first; ++source) {
      if (c.layers[source].attention.window == layer.attention.window) layer.kv_from = source;
    }
    if (layer.kv_from < 0 || layer.attention.heads != c.layers[layer.kv_from].attention.heads)
      fields.refuse("num_kv_shared_layers", "so few that an earlier layer of each kind has KV");
    if (fields.flag("use_double_wide_mlp").value_or(false)) layer.mlp.width_factor = 2;
  }
}

std::optional<MoeConfig> read_gemma4_moe(const Fields& fields, int hidden) {
  if (!fields.flag("enable_moe_block").value_or(false)) return std::nullopt;
  const int experts = read_size(fields, "num_experts", kMaxExperts);
  return MoeConfig{.routing = {.experts = experts,
                               .top_k = read_size(fields, "top_k_experts", std::min(experts, 64)),
                               .normalizes = true},
                   .expert = {hidden, read_size(fields, "moe_intermediate_size", kMaxExpertWidth), kGeluGate},
                   .names = {.router = "router.proj", .expert_scales = "router.per_expert_scale"}};
}

}  // namespace

Gemma4Config read_gemma4_config(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 131072, "head_dim": 256,
      "sliding_window": 512, "tie_word_embeddings": true, "rope_parameters": {
      "sliding_attention": {"rope_theta": 1e4},
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})");
  Gemma4Config c{read_decoder_config(fields)};
  if (fields.text("hidden_activation").value_or("gelu_pytorch_tanh") != "gelu_pytorch_tanh")
    fields.refuse("hidden_activation", "gelu_pytorch_tanh");
  if (fields.text("use_bidirectional_attention") == "all")
    fields.refuse("use_bidirectional_attention", "null or vision");
  c.embedding_scale = std::sqrt(static_cast<float>(c.hidden));
  if (fields.find("final_logit_softcapping") != nullptr)
    c.logit_softcap = static_cast<float>(fields.positive("final_logit_softcapping"));

  GqaConfig attention{.hidden = c.hidden,
                      .heads = read_heads(fields, c),
                      .qk_norm = c.norm,
                      .scales_scores = false,
                      .norms_values = true};
  read_attention_bias(fields, attention);
  const std::optional<MoeConfig> moe = read_gemma4_moe(fields, c.hidden);
  const std::vector<bool> slides = read_layer_types(fields, c.num_layers, "sliding_attention", 6);
  for (int i = 0; i < c.num_layers; ++i) {
    attention.window = slides[i] && i + 1 < c.num_layers ? fields.count("sliding_window") : 0;
    attention.sees_whole_images = attention.window > 0;
    attention.keys_are_values = attention.window == 0 && fields.flag("attention_k_eq_v").value_or(false);
    c.layers.push_back(
        {.norm = c.norm, .attention = attention, .mlp = {c.hidden, c.intermediate, kGeluGate}, .moe = moe});
  }
  read_heads_by_layer(fields, c.layers);
  read_shared_kv(fields, c);
  for (Gemma4LayerConfig& layer : c.layers)
    layer.attention.rope = read_layer_rope(fields, layer.attention.window, layer.attention.heads.head_dim);

  if (const char* key = "hidden_size_per_layer_input"; !fields.is_null(key) && fields.integer(key) != 0) {
    c.input_width = read_size(fields, key, 1024, 256);
    c.input_vocabulary = fields.count("vocab_size_per_layer_input", 262'144);
  }
  return c;
}

DecoderLayers make_gemma4_layers(const Builder& b, const Gemma4Config& config) {
  const auto embeddings =
      config.input_width > 0 ? std::make_shared<PerLayerEmbeddings>(b / "model", config) : nullptr;
  DecoderLayers layers;
  std::vector<KvLocation> slots(config.num_layers);
  std::array last_with_kv{config.num_layers,
                          config.num_layers};  // of the full layers, and of the sliding ones
  for (int i = b.options().first_layer; i < std::min(b.options().end_layer, config.num_layers); ++i) {
    const Builder own = b.layer(i);
    Gemma4LayerConfig c = config.layers[i];
    if (c.kv_from >= 0) c.attention.shared_kv = slots[c.kv_from];
    if (c.kv_from >= 0) own.reads_layer(c.kv_from);
    if (c.kv_from < 0) last_with_kv[c.attention.window > 0 ? 1 : 0] = i;
    // An assistant reads those two layers' KV, and runs in the last pipeline stage.
    if (i + 1 == config.num_layers) own.reads_layer(std::ranges::min(last_with_kv));
    auto layer = std::make_unique<Gemma4Layer>(own, c);
    if (embeddings) layer->input = std::make_unique<PerLayerInput>(own, c.norm, embeddings, i);
    slots[i] = layer->attention.kv_location();
    layers.push_back(std::move(layer));
  }
  return layers;
}

DecoderSpec read_gemma4(const ConfigFields& given) {
  Gemma4Config c = read_gemma4_config(given);
  c.rereads_embedding = c.input_width > 0;
  if (c.lacks_kv)
    fail("the model has no keys and values of its own, so it can only draft; name it in --draft");
  return {c, [c](const Builder& b) { return make_gemma4_layers(b, c); }};
}

DecoderSpec read_gemma4_unified(const ConfigFields& given) {
  return read_gemma4(given.with_defaults(
      R"({"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0})"));
}

}  // namespace forerun
