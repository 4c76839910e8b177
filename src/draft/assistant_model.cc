#include "draft/assistant_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/fail.h"
#include "layers/weight_loader.h"
#include "models/families.h"

namespace forerun {
namespace {

// The target's last layer with KV that slides if `layer` does, or -1.
int layer_read_by(const LayerConfig& layer, const ModelConfig& target) {
  int last = -1;
  for (int i = 0; i < std::ssize(target.layers); ++i) {
    const LayerConfig& other = target.layers[i];
    if (other.has_kv && !other.is_recurrent && (other.window > 0) == (layer.window > 0)) last = i;
  }
  return last;
}

}  // namespace

bool is_assistant(const Tensors& tensors) { return tensors.has("pre_projection.weight"); }

AssistantConfig read_assistant_config(const Json& config, const std::string& source,
                                      const ModelConfig& target) {
  const Fields top(config, source + ": ");
  if (top.count("backbone_hidden_size", 1536) != target.hidden)
    top.refuse("backbone_hidden_size",
               fmt::format("{}, the model's; use a drafter that was made for it", target.hidden));
  Json text = text_config_of(config);
  text.erase("architectures");
  text.update({{"model_type", "gemma4_text"},
               {"num_kv_shared_layers", text["num_hidden_layers"]},
               {"hidden_size_per_layer_input", 0}});
  AssistantConfig own{read_model_config(text, source)};
  own.shape.heads.is_int8 = target.heads.is_int8;
  for (LayerConfig& layer : own.shape.layers) {
    const int read = layer_read_by(layer, target);
    const Heads heads = own.shape.heads_of(layer);
    const Heads theirs = read < 0 || target.latent ? Heads{} : target.heads_of(target.layers[read]);
    if (heads.kv != theirs.kv || heads.width != theirs.width)
      fail(
          "{}: the drafter reads {} KV heads of width {} in a {} layer, which the model lacks; use a drafter "
          "that was made for it",
          source, heads.kv, heads.width, layer.window > 0 ? "sliding" : "full");
    layer.window = std::min(layer.window, target.layers[read].window);
    layer.expires = target.layers[read].expires;
    own.layers_read.push_back(read);
  }
  if (top.flag("use_ordered_embeddings").value_or(false)) {
    own.clusters.experts = size_of(top, "num_centroids", kMaxExperts, 2048);
    own.clusters.top_k = size_of(top, "centroid_intermediate_top_k", std::min(own.clusters.experts, 64), 32);
    if (target.vocabulary != own.shape.vocabulary || own.shape.vocabulary % own.clusters.experts != 0)
      top.refuse("num_centroids", "a divisor of vocab_size, which must be the model's");
  }
  return own;
}

AssistantModel::AssistantModel(const Model& model, const AssistantConfig& config, Tensors& tensors,
                               Precision precision)
    : target(model),
      clusters(config.clusters),
      layers_read(config.layers_read),
      vectors(model.backend()),
      layers(model.backend(), config.shape, vectors) {
  if (target.splits_head())
    fail("an assistant reads the model's whole KV, which --tp cuts; use --draft self or lookup");
  const int width = target.config().hidden;
  const int hidden = layers.config.hidden;
  WeightLoader loader(layers, tensors, vectors, precision);
  loader.defer(input, loader.fusion("pre_projection", hidden, 2, width));
  layers.wiring = layers.config.wire(loader, layers, nullptr);
  final_norm = loader.norm("model.norm", hidden);
  loader.defer(output, loader.linear({{"post_projection", width}}, {hidden}));
  load_head(loader, tensors);
  bytes_ = loader.pack_all();
}

void AssistantModel::load_head(WeightLoader& loader, Tensors& tensors) {
  const int stored = layers.config.vocabulary;
  const int hidden = layers.config.hidden;
  std::vector<Token> order(std::min(stored, target.config().vocabulary));
  std::iota(order.begin(), order.end(), 0);
  const char* module = tensors.has("lm_head.weight") ? "lm_head" : "model.embed_tokens";
  loader.set_aside("model.embed_tokens.");
  if (clusters.experts == 0) {
    tokens = vectors.copy_of(order);
    return loader.defer(head, loader.table(module, stored, tokens.size, hidden));
  }
  const std::vector<std::int64_t> listed = tensors.integers("masked_embedding.token_ordering");
  if (listed.size() != order.size() || std::ranges::min(listed) < 0 || std::ranges::max(listed) >= stored)
    fail("the drafter's masked_embedding.token_ordering is no list of its {} tokens; fetch it again", stored);
  order.assign(listed.begin(), listed.end());
  tokens = vectors.copy_of(order);
  loader.defer(centroids, loader.unrounded({{"masked_embedding.centroids", clusters.experts}}, hidden));
  const auto token_of_row = [order](int row) { return order[row]; };
  loader.defer(
      head, in_groups(loader.linear({{module, stored, stored, token_of_row}}, {hidden}), clusters.experts));
}

Caches AssistantModel::borrow(const Caches& targets) const {
  Caches own{.window_blocks = targets.window_blocks};
  for (int i = 0; i < layers.size(); ++i) {
    const auto [group, place] = target.layers().layout.places[layers_read[i]];
    own.kv.push_back(
        {targets.kv[group].layer(place).data, layers.layout.groups[i].heads, 1, targets.kv[group].blocks});
  }
  return own;
}

std::string AssistantModel::describe() const {
  return fmt::format("  {}\n  on the model's KV; {}\n", forerun::describe(layers.config),
                     centroids
                         ? fmt::format("scores {} of {} clusters of tokens", clusters.top_k, clusters.experts)
                         : "scores all tokens");
}

DraftProfile AssistantModel::profile() const {
  const std::size_t scored = centroids ? head->bytes / clusters.experts * clusters.top_k : head->bytes;
  return stepwise_profile(target, layers.config,
                          layers.pass_bytes() + bytes_of({&input, &output, &centroids}) + scored);
}

}  // namespace forerun
