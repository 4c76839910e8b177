#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "models/families.h"

namespace forerun {
namespace {

void read_groups(const Fields& fields, Routing& routing) {
  routing.groups = size_of(fields, "n_group", kMaxExpertGroups, 8);
  routing.kept_groups = size_of(fields, "topk_group", routing.groups, 4);
  if (routing.experts % routing.groups != 0 || routing.experts / routing.groups < routing.group_best)
    fields.refuse("n_group", fmt::format("a divisor of n_routed_experts that leaves at least {} in a group",
                                         routing.group_best));
  if (routing.experts / routing.groups * routing.kept_groups < routing.top_k)
    fields.refuse("topk_group", "enough groups to hold num_experts_per_tok");
}

void read_deepseek_experts(const Fields& fields, bool is_v2, ModelConfig& config) {
  ExpertConfig& experts = config.experts;
  Routing& routing = experts.routing =
      read_choice(fields, "n_routed_experts", is_v2 ? 64 : 256, is_v2 ? 0 : 8);
  const std::string scoring = fields.text("scoring_func").value_or(is_v2 ? "softmax" : "sigmoid");
  if (scoring != (is_v2 ? "softmax" : "sigmoid"))
    fields.refuse("scoring_func", is_v2 ? "softmax" : "sigmoid");
  const std::string method = fields.text("topk_method").value_or(is_v2 ? "greedy" : "noaux_tc");
  if (is_v2 ? method != "greedy" && method != "group_limited_greedy" : method != "noaux_tc")
    fields.refuse("topk_method", is_v2 ? "greedy or group_limited_greedy" : "noaux_tc");
  routing.is_sigmoid = experts.has_bias = !is_v2;
  routing.group_best = is_v2 ? 1 : 2;
  routing.normalizes = !is_v2 && fields.flag("norm_topk_prob").value_or(true);
  routing.scale = static_cast<float>(fields.positive("routed_scaling_factor", is_v2 ? 1 : 2.5));
  if (method != "greedy") read_groups(fields, routing);
  experts.inner = size_of(fields, "moe_intermediate_size", kMaxWidth / 64);
  if (fields.integer("n_shared_experts") != 0 && !fields.is_null("n_shared_experts"))
    experts.shared_inner = experts.inner * size_of(fields, "n_shared_experts", 64, is_v2 ? 2 : 1);

  if (fields.count("moe_layer_freq", 1) != 1) fields.refuse("moe_layer_freq", "1");
  const Json* types = fields.find("mlp_layer_types");
  if (types != nullptr && (!types->is_array() || types->size() != config.layers.size()))
    fields.refuse("mlp_layer_types", "a list with num_hidden_layers entries");
  const int dense = fields.integer("first_k_dense_replace").value_or(is_v2 ? 0 : 3);
  for (int i = 0; i < std::ssize(config.layers); ++i)
    config.layers[i].has_experts = types != nullptr ? (*types)[i] == "sparse" : i >= dense;
}

void read_latent(const Fields& fields, ModelConfig& config) {
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (fields.flag(key).value_or(false)) fields.refuse(key, "false for this architecture");
  }
  LatentConfig& latent = config.latent.emplace();
  latent.shape = {.heads = size_of(fields, "num_attention_heads", kMaxHeads),
                  .rank = size_of(fields, "kv_lora_rank", 4096, 512),
                  .plain = size_of(fields, "qk_nope_head_dim", 1024, 128),
                  .rotated = size_of(fields, "qk_rope_head_dim", 1024, 64),
                  .value = size_of(fields, "v_head_dim", 1024, 128),
                  .adjacent_pairs = fields.flag("rope_interleave").value_or(true)};
  if (latent.shape.rotated % 2 != 0) fields.refuse("qk_rope_head_dim", "even");
  latent.query_rank = fields.is_null("q_lora_rank") ? 0 : size_of(fields, "q_lora_rank", 16'384, 1536);
  config.heads = {.queries = latent.shape.heads, .kv = 1, .width = latent.shape.rotated};
}

}  // namespace

Routing read_choice(const Fields& fields, const char* key, int experts, int top_k) {
  Routing routing{.experts = size_of(fields, key, kMaxExperts, experts)};
  routing.top_k = size_of(fields, "num_experts_per_tok", std::min(routing.experts, 64), top_k);
  return routing;
}

void read_granite_moe(const Fields& fields, ModelConfig& config) {
  config.experts = {.routing = read_choice(fields, "num_local_experts", 8, 2),
                    .inner = config.inner,
                    .names = {"block_sparse_moe.router.layer", "block_sparse_moe.", "input_linear.weight",
                              "output_linear.weight"}};
  config.experts.names.are_stacked = true;
  config.experts.routing.normalizes = true;
  for (LayerConfig& layer : config.layers) layer.has_experts = true;
  read_attention_bias(fields, config);
  const auto read = [&](const char* key) { return static_cast<float>(fields.positive(key, 1)); };
  config.gains = {.embedding = read("embedding_multiplier"),
                  .scores = read("attention_multiplier") * std::sqrt(static_cast<float>(config.heads.width)),
                  .branches = read("residual_multiplier"),
                  .logits = 1 / read("logits_scaling")};
}

void read_qwen3_experts(const Fields& fields, ModelConfig& config) {
  const char* key = fields.find("num_experts") != nullptr ? "num_experts" : "num_local_experts";
  config.experts = {.routing = read_choice(fields, key, 128, 8),
                    .inner = size_of(fields, "moe_intermediate_size", kMaxWidth / 64, 768)};
  config.experts.routing.normalizes = fields.flag("norm_topk_prob").value_or(false);
  const Json dense = fields.json().value("mlp_only_layers", Json());
  const int step = fields.count("decoder_sparse_step", 1);
  for (int i = 0; i < std::ssize(config.layers); ++i)
    config.layers[i].has_experts = (i + 1) % step == 0 && std::ranges::count(dense, Json(i)) == 0;
}

void read_deepseek_v2(const Fields& fields, ModelConfig& config) {
  read_latent(fields, config);
  read_deepseek_experts(fields, true, config);
}

void read_deepseek_v3(const Fields& fields, ModelConfig& config) {
  read_latent(fields, config);
  read_deepseek_experts(fields, false, config);
}

void read_deepseek_v32(const Fields& fields, ModelConfig& config) {
  read_deepseek_v3(fields, config);
  if (!config.latent || config.latent->query_rank == 0)
    fields.refuse("q_lora_rank", "a number, since the indexer reads that vector");
  MlaShape& shape = config.latent->shape;
  shape.index_heads = size_of(fields, "index_n_heads", kMaxHeads, 64);
  shape.index_width = size_of(fields, "index_head_dim", 1024, 128);
  shape.index_top = size_of(fields, "index_topk", kMaxWidth, 2048);
  if (shape.index_width < shape.rotated) fields.refuse("index_head_dim", "at least qk_rope_head_dim");
}

}  // namespace forerun
