#include "draft/assistant_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/fail.h"

namespace forerun {
namespace {

// The target's last attention layer that has KV and is sliding or full as asked, or -1.
int last_layer_with_kv(const ModelInfo& target, bool slides) {
  int last = -1;
  for (int i = 0; i < std::ssize(target.attention); ++i) {
    if (target.attention[i].owns_kv && (target.attention[i].window > 0) == slides) last = i;
  }
  return last;
}

}  // namespace

bool is_assistant(const Tensors& tensors) { return tensors.has("pre_projection.weight"); }

AssistantConfig read_assistant_config(const Json& config, const std::string& source,
                                      const ModelInfo& target) {
  const Fields top(config, source + ": ");
  if (top.count("backbone_hidden_size", 1536) != target.hidden)
    top.refuse("backbone_hidden_size",
               fmt::format("{}, the model's; use a drafter that was made for it", target.hidden));
  Json text = text_config_of(config);
  text.update({{"num_kv_shared_layers", text["num_hidden_layers"]}, {"hidden_size_per_layer_input", 0}});
  AssistantConfig own{read_gemma4_config({text, source})};
  for (Gemma4LayerConfig& layer : own.shape.layers) {
    GqaConfig& attention = layer.attention;
    const int read = last_layer_with_kv(target, attention.window > 0);
    const Heads theirs = read < 0 || target.attention[read].mla ? Heads{} : target.attention[read].heads;
    if (attention.heads.kv != theirs.kv || attention.heads.head_dim != theirs.head_dim)
      fail(
          "{}: the drafter reads {} KV heads of width {} in a {} layer, which the model lacks; use a drafter "
          "that was made for it",
          source, attention.heads.kv, attention.heads.head_dim, attention.window > 0 ? "sliding" : "full");
    attention.window = std::min(attention.window, target.attention[read].window);
    own.layers_read.push_back(read);
  }
  if (top.flag("use_ordered_embeddings").value_or(false)) {
    own.clusters.experts = read_size(top, "num_centroids", kMaxExperts, 2048);
    own.clusters.top_k =
        read_size(top, "centroid_intermediate_top_k", std::min(own.clusters.experts, 64), 32);
    if (target.vocabulary != own.shape.vocabulary || own.shape.vocabulary % own.clusters.experts != 0)
      top.refuse("num_centroids", "a divisor of vocab_size, which must be the model's");
  }
  return own;
}

AssistantModel::AssistantModel(const Model& model, AssistantConfig config, Tensors& tensors,
                               const DraftOptions& options)
    : target(model),
      shape(config.shape),
      clusters(config.clusters),
      stack({.kv_shards = model.stack().options().kv_shards,
             .kv_group = model.stack().options().kv_group,
             .int8_kv = model.options().int8_kv,
             .max_window = options.max_window}),
      input(make_fusion(Builder(stack), "pre_projection", shape.hidden, 2, target.info().hidden)),
      final_norm(Builder(stack) / "model.norm", shape.norm),
      output(Builder(stack), "post_projection", target.info().hidden, shape.hidden) {
  if (target.splits_head())
    fail("an assistant reads the model's whole KV, which --tp cuts; use --draft self or lookup");
  const Builder b(stack);
  const std::vector<AttentionStats>& own = target.stack().stats().attention;
  for (int i = 0; i < shape.num_layers; ++i) {
    const auto index = config.layers_read[i] - (std::ssize(target.info().attention) - std::ssize(own));
    if (index < 0) fail("the assistant reads KV that the last pipeline stage lacks; use a smaller --pp");
    config.shape.layers[i].attention.shared_kv = own[index].kv;
  }
  layers = make_gemma4_layers(b, config.shape);
  if (clusters.experts > 0)
    centroids = std::make_unique<Linear>(b, "masked_embedding.centroids", clusters.experts, shape.hidden,
                                         LinearOptions{.stays_bf16 = true});
  b.on_load([this](WeightLoader& loader) { load_head(loader); });
  stack.load(target.backend(), tensors, {options.precision, shape.widens_bytes});
}

void AssistantModel::load_head(WeightLoader& loader) {
  Tensors& tensors = loader.tensors();
  const int stored = shape.vocabulary;
  std::vector<Token> order(std::min(stored, target.info().vocabulary));
  std::iota(order.begin(), order.end(), 0);
  const char* module = tensors.has("lm_head.weight") ? "lm_head" : "model.embed_tokens";
  tensors.ignore("model.embed_tokens.");
  if (!centroids) {
    tokens = loader.upload(order);
    return loader.pack_later(head, loader.as_table(loader.table(module, stored, tokens.size, shape.hidden)));
  }
  const std::vector<std::int64_t> listed = tensors.integers("masked_embedding.token_ordering");
  if (listed.size() != order.size() || std::ranges::min(listed) < 0 || std::ranges::max(listed) >= stored)
    fail("the drafter's masked_embedding.token_ordering is no list of its {} tokens; fetch it again", stored);
  order.assign(listed.begin(), listed.end());
  tokens = loader.upload(order);
  const LinearPart by_cluster{module, stored, stored, [order](int row) { return order[row]; }};
  loader.pack_later(head, read_linear(loader, "", {by_cluster}, shape.hidden, {.groups = clusters.experts}));
}

std::string AssistantModel::describe() const {
  return fmt::format("  {}\n  on the model's KV; {}\n", ModelInfo{shape, stack.stats()}.describe(),
                     centroids
                         ? fmt::format("scores {} of {} clusters of tokens", clusters.top_k, clusters.experts)
                         : "scores all tokens");
}

DraftProfile AssistantModel::profile() const {
  const std::size_t scored = centroids ? head->bytes / clusters.experts * clusters.top_k : head->bytes;
  return autoregressive_profile(target, stack.stats(),
                                stack.active_bytes().device + input->weight().bytes + scored);
}

}  // namespace forerun
