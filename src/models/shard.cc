#include "models/shard.h"

#include <fmt/core.h>

#include <algorithm>

namespace forerun {
namespace {

// At the edges of FP8's blocks, if there are enough of them.
Slice slice_of(int whole, int part, int parts) {
  const int unit = whole >= kFp8Inputs * parts ? kFp8Inputs : 1;
  const auto edge = [&](int index) { return index == parts ? whole : whole / unit * index / parts * unit; };
  return {edge(part), edge(part + 1) - edge(part), whole};
}

Slice equal_slice(int whole, int part, int parts) {
  return {whole * part / parts, std::max(whole / parts, 1), whole};
}

}  // namespace

Shard::Shard(const ModelConfig& whole, const RankLayout& layout, int rank)
    : queries(equal_slice(whole.heads.queries, rank % layout.tp, layout.tp)),
      kv(equal_slice(whole.heads.kv, rank % layout.tp, layout.tp)),
      recurrent_keys(equal_slice(whole.recurrent.key_heads, rank % layout.tp, layout.tp)),
      inner(slice_of(whole.inner, rank % layout.tp, layout.tp)),
      shared_inner(slice_of(whole.experts.shared_inner, rank % layout.tp, layout.tp)),
      experts(equal_slice(whole.experts.routing.experts, rank / layout.expert_split(), layout.ep)),
      expert_inner(slice_of(whole.experts.inner, rank % layout.expert_split(), layout.expert_split())),
      adds_biases(rank % layout.tp == 0) {
  for (int i = 0; i < std::ssize(whole.layers); ++i) {
    if (const int own = whole.layers[i].kv_heads; own > 0)
      layer_kv[i] = equal_slice(own, rank % layout.tp, layout.tp);
  }
}

ModelConfig Shard::narrow(ModelConfig whole) const {
  whole.heads.queries = queries.count;
  whole.heads.kv = kv.count;
  if (whole.latent) whole.latent->shape.heads = queries.count;
  for (const auto& [layer, own] : layer_kv) whole.layers[layer].kv_heads = own.count;
  if (DeltaShape& shape = whole.recurrent; shape.key_heads > 0) {
    shape.value_heads = shape.value_heads / shape.key_heads * recurrent_keys.count;
    shape.key_heads = recurrent_keys.count;
  }
  whole.inner = inner.count;
  whole.experts.shared_inner = shared_inner.count;
  whole.experts.inner = expert_inner.count;
  whole.experts.own = experts;
  return whole;
}

Slice head_slice(int vocabulary, int rank, int ranks) {
  const int each = ceil_div(vocabulary, ranks);
  return {rank * each, std::min(each, vocabulary - rank * each), vocabulary};
}

std::optional<std::string> find_fault(const RankLayout& layout, const ModelConfig& config) {
  const Heads heads = config.heads;
  const ExpertConfig& experts = config.experts;
  if (heads.queries % layout.tp != 0)
    return fmt::format("--tp {} does not divide the model's {} heads", layout.tp, heads.queries);
  for (const LayerConfig& layer : config.layers) {
    if (const int kv = config.heads_of(layer).kv; kv % layout.tp != 0 && layout.tp % kv != 0)
      return fmt::format("--tp {} neither divides the model's {} KV heads nor is a multiple of them",
                         layout.tp, kv);
  }
  if (config.recurrent.key_heads % layout.tp != 0)
    return fmt::format("--tp {} does not divide the {} key heads of the model's recurrent layers", layout.tp,
                       config.recurrent.key_heads);
  if (config.recurrent_layers() > 0 && layout.cp > 1)
    return fmt::format("--cp is {}, but recurrent layers take their tokens in order", layout.cp);
  if (config.inner < layout.tp || (experts.shared_inner > 0 && experts.shared_inner < layout.tp) ||
      head_slice(config.vocabulary, layout.tp - 1, layout.tp).count < 1)
    return fmt::format("the model is too narrow for --tp {}", layout.tp);
  if (config.expert_parameters() == 0)
    return layout.ep == 1 ? std::nullopt
                          : std::optional(fmt::format("--ep is {}, but the model has no experts", layout.ep));
  if (layout.ranks() % layout.ep != 0)
    return fmt::format("--ep {} does not divide the {} ranks", layout.ep, layout.ranks());
  if (experts.routing.experts % layout.ep != 0)
    return fmt::format("--ep {} does not divide the model's {} experts", layout.ep, experts.routing.experts);
  if (!can_exchange(layout))
    return fmt::format("with --dp, an expert cannot be split, so --ep must be {}", layout.ranks());
  if (experts.inner < layout.expert_split())
    return fmt::format("the experts are too narrow to be split over {} ranks", layout.expert_split());
  return std::nullopt;
}

std::optional<RankLayout> suggest_layout(int ranks, const ModelConfig& config) {
  for (int tp = ranks; tp > 0; --tp) {
    for (int ep = ranks; ep > 0 && ranks % tp == 0; --ep) {
      for (const RankLayout layout : {RankLayout{tp, ranks / tp, 1, ep}, RankLayout{tp, 1, ranks / tp, ep}}) {
        if (!find_fault(layout, config)) return layout;
      }
    }
  }
  return std::nullopt;
}

}  // namespace forerun
