// DeepSeek-V4: hyper-connections around compressed attention and an MoE, which in the first layers routes by
// token id.
#include "models/deepseek_v4.h"

#include <bit>
#include <nlohmann/json.hpp>

#include "models/registry.h"

namespace forerun {

DeepSeekV4Layer::DeepSeekV4Layer(const Builder& b, const Config& c)
    : around_attention(b, "hc_attn", c.streams, HyperConnection::Use::kAroundSublayer),
      attention_norm(b / "attn_norm", c.streams.norm),
      attention(b / "attn", c.attention),
      around_moe(b, "hc_ffn", c.streams, HyperConnection::Use::kAroundSublayer),
      moe_norm(b / "ffn_norm", c.streams.norm),
      moe(b / "ffn", c.moe),
      routes_by_token(!c.moe.names.hash_table.empty()) {}

void DeepSeekV4Layer::attend(const Forward& f, Matrix streams) const {
  attention(f, attention_norm(f, around_attention.read(f, streams)), around_attention.branch(f, streams));
  if (f.only_fills_caches) return;
  around_attention.write(f, streams);
  // Hash routing reads the batch's tokens, so such a layer cannot leave any row out.
  if (routes_by_token) add_experts(f, streams);
}

void DeepSeekV4Layer::feed_forward(const Forward& f, Matrix streams) const {
  if (!routes_by_token) add_experts(f, streams);
}

void DeepSeekV4Layer::add_experts(const Forward& f, Matrix streams) const {
  moe(f, moe_norm.deferred(f, around_moe.read(f, streams)), around_moe.branch(f, streams));
  around_moe.write(f, streams);
}

void DeepSeekV4Layer::store_kv(const Forward& f, Matrix streams) const {
  attention.store_kv(f, attention_norm(f, around_attention.read(f, streams)));
}

namespace {

constexpr const char* kSlidingLayer = "sliding_attention";
constexpr const char* kSparseLayer = "compressed_sparse_attention";
constexpr const char* kHeavyLayer = "heavily_compressed_attention";

// A published config has compress_ratios. One that transformers has saved has layer_types instead.
std::vector<std::string> read_v4_layer_types(const Fields& fields, int layers) {
  std::vector<std::string> types =
      read_layer_list(fields, "layer_types", layers, {kSlidingLayer, kSparseLayer, kHeavyLayer});
  const Json ratios = fields.json().value("compress_ratios", Json());
  for (int i = static_cast<int>(types.size()); i < layers; ++i) {
    if (!ratios.is_array() || std::ssize(ratios) < layers ||
        (ratios[i] != 0 && ratios[i] != 4 && ratios[i] != 128))
      fields.refuse("compress_ratios", "a list with 0, 4 or 128 for each layer");
    types.emplace_back(ratios[i] == 0 ? kSlidingLayer : ratios[i] == 4 ? kSparseLayer : kHeavyLayer);
  }
  return types;
}

int read_ratio(const Fields& fields, const std::string& type) {
  const int usual = type == kSparseLayer ? 4 : 128;
  const std::optional<Fields> rates = fields.object("compress_rates");
  const int ratio = rates ? read_size(*rates, type.c_str(), 1024, usual) : usual;
  if (rates && (ratio < 2 || !std::has_single_bit(static_cast<unsigned>(ratio))))
    rates->refuse(type, "a power of two from 2 on");
  return ratio;
}

// Layers with compressed entries have their own RoPE base. A published config has one rope_scaling, which
// applies only to those layers.
Rope read_v4_rope(const ConfigFields& fields, bool has_entries, int rope_dim) {
  const int positions = fields.count("max_position_embeddings");
  const char* label = has_entries ? "compress" : "main";
  if (fields.object("rope_parameters").value_or(fields).find(label) != nullptr)
    return read_rope(fields, label, rope_dim, positions, rope_dim);
  Json scaling = has_entries ? rope_fields(fields, label).json() : Json::object();
  scaling["rope_theta"] = fields.positive(has_entries ? "compress_rope_theta" : "rope_theta");
  scaling.emplace("attention_factor", 1);
  return read_rope(ConfigFields({{"rope_scaling", scaling}}, fields.source()), label, rope_dim, positions,
                   rope_dim);
}

CompressedAttentionConfig read_v4_attention(const ConfigFields& fields, const NormConfig& norm,
                                            const std::string& type) {
  const int heads = read_size(fields, "num_attention_heads", kMaxHeads);
  const int width = read_size(fields, "head_dim", 1024);
  const double share = std::clamp(fields.number("partial_rotary_factor").value_or(0.125), 0.0, 1.0);
  const int rope_dim = read_size(fields, "qk_rope_head_dim", width, static_cast<int>(width * share));
  if (rope_dim < 2 || rope_dim % 2 != 0) fields.refuse("qk_rope_head_dim", "even");
  CompressedAttentionConfig c{.norm = norm,
                              .kv = {.shape = {.heads = heads,
                                               .kv_lora_rank = width - rope_dim,
                                               .rope_dim = rope_dim,
                                               .v_dim = width},
                                     .rope = read_v4_rope(fields, type != kSlidingLayer, rope_dim),
                                     .window = read_size(fields, "sliding_window", 1 << 16),
                                     .ratio = type != kSlidingLayer ? read_ratio(fields, type) : 0},
                              .query_rank = read_size(fields, "q_lora_rank", 16'384),
                              .output_groups = fields.count("o_groups"),
                              .output_rank = read_size(fields, "o_lora_rank", 16'384)};
  if (heads % c.output_groups != 0) fields.refuse("o_groups", "a divisor of num_attention_heads");
  if (type != kSparseLayer) return c;
  MlaShape& shape = c.kv.shape;
  shape.index_heads = read_size(fields, "index_n_heads", kMaxHeads, 64);
  shape.index_head_dim = read_size(fields, "index_head_dim", 1024, 128);
  shape.index_top_k = read_size(fields, "index_topk", kMaxWidth, 512);
  shape.interleaved_index_rope = true;
  if (shape.index_head_dim < rope_dim) fields.refuse("index_head_dim", "at least qk_rope_head_dim");
  return c;
}

MoeConfig read_v4_moe(const Fields& fields, const DecoderConfig& decoder, bool routes_by_token) {
  if (fields.text("scoring_func").value_or("sqrtsoftplus") != "sqrtsoftplus")
    fields.refuse("scoring_func", "sqrtsoftplus");
  if (fields.count("n_shared_experts", 1) != 1) fields.refuse("n_shared_experts", "1");
  MoeConfig c{.routing = read_routing(fields, "n_routed_experts"),
              .expert = {.hidden = decoder.hidden,
                         .intermediate = read_size(fields, "moe_intermediate_size", kMaxExpertWidth),
                         .gate = Gate{.limit = static_cast<float>(fields.positive("swiglu_limit"))},
                         .names = MlpNames::numbered()},
              .shared_intermediate = decoder.intermediate,
              .names = {.router_bias = routes_by_token ? "" : "gate.bias",
                        .hash_table = routes_by_token ? "gate.tid2eid" : ""},
              .vocabulary = decoder.vocabulary};
  c.routing.scoring = Scoring::kSqrtSoftplus;
  c.routing.normalizes = true;
  c.routing.scale = static_cast<float>(fields.positive("routed_scaling_factor"));
  return c;
}

}  // namespace

DeepSeekV4Config read_deepseek_v4_config(const ConfigFields& given) {
  const ConfigFields fields = given
                                  .with_defaults(R"({"max_position_embeddings": 1048576, "head_dim": 512,
      "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "rope_theta": 1e4,
      "compress_rope_theta": 160000, "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
      "routed_scaling_factor": 1.5, "swiglu_limit": 10})")
                                  .with_alias("intermediate_size", "moe_intermediate_size");
  DeepSeekV4Config c{read_decoder_config(fields)};
  c.streams = read_streams(fields, "hc_mult", c.hidden);
  const StreamsConfig streams{.norm = c.norm,
                              .streams = c.streams,
                              .epsilon = static_cast<float>(fields.positive("hc_eps", 1e-6)),
                              .sinkhorn_rounds = read_size(fields, "hc_sinkhorn_iters", 1000, 20)};
  const std::vector<std::string> types = read_v4_layer_types(fields, c.num_layers);
  const std::vector<std::string> routers =
      read_layer_list(fields, "mlp_layer_types", c.num_layers, {"hash_moe", "moe"});
  for (int i = 0; i < c.num_layers; ++i) {
    const bool routes_by_token =
        !routers.empty() ? routers[i] == "hash_moe" : i < fields.integer("num_hash_layers").value_or(3);
    c.layers.push_back(
        {streams, read_v4_attention(fields, c.norm, types[i]), read_v4_moe(fields, c, routes_by_token)});
  }
  c.drafter_layer = {streams, read_v4_attention(fields, c.norm, kSlidingLayer),
                     read_v4_moe(fields, c, false)};
  return c;
}

std::unique_ptr<HyperConnection> make_deepseek_v4_output(const Builder& b, const StreamsConfig& streams) {
  return std::make_unique<ManifoldHyperConnection>(b, "hc_head", streams, HyperConnection::Use::kOutput);
}

DecoderSpec read_deepseek_v4(const ConfigFields& given) {
  const DeepSeekV4Config c = read_deepseek_v4_config(given);
  DecoderSpec spec = decoder_of<DeepSeekV4Layer>(c, c.layers);
  spec.make_mtp_layer = [layer = c.drafter_layer](const Builder& b, bool) {
    return std::make_unique<DeepSeekV4Layer>(b, layer);
  };
  spec.make_output_connection = [streams = c.drafter_layer.streams](const Builder& b) {
    return make_deepseek_v4_output(b, streams);
  };
  return spec;
}

}  // namespace forerun
