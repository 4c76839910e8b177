#include "models/layouts.h"

#include <algorithm>

namespace forerun {

Slice head_slice(int vocabulary, int rank, int ranks) {
  const int each = ceil_div(vocabulary, ranks);
  return {rank * each, std::min(each, vocabulary - rank * each), vocabulary};
}

std::vector<int> stage_edges(const ModelInfo& model, int stages) {
  const auto count = static_cast<int>(model.layers.size());
  std::vector<std::int64_t> before(count + 1);  // the parameters before each layer
  for (int i = 0; i < count; ++i) before[i + 1] = before[i] + model.layers[i].parameters;
  before[count] += model.head_parameters() * (model.tied_head ? 1 : 2);
  std::vector<int> cuts;  // where a stage may end, from the top down
  for (int i = count, read = count; i > 0; --i) {
    if (read >= i) cuts.push_back(i);
    read = std::min(read, model.layers[i - 1].reads_from);
  }
  struct Split {
    std::int64_t largest = INT64_MAX;
    std::vector<int> edges;
  };
  std::vector<Split> best(count + 1);  // of the layers before each edge, into the stages so far
  best[0] = {0, {0}};
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<Split> next(count + 1);
    for (const int end : cuts) {
      for (int first = 0; first < end; ++first) {
        const std::int64_t largest = std::max(best[first].largest, before[end] - before[first]);
        if (largest < next[end].largest) next[end] = {largest, best[first].edges};
      }
      if (!next[end].edges.empty()) next[end].edges.push_back(end);
    }
    best = std::move(next);
  }
  return best[count].edges;
}

std::optional<std::string> find_layout_error(const RankLayout& layout, const DecoderSpec& spec) {
  if (layout.dcp > 1 && layout.cp > 1) return "--dcp and --cp cannot be combined";
  if (layout.tp > 1 && layout.tp % layout.dcp != 0)
    return fmt::format("--dcp {} does not divide --tp {}, whose ranks it uses", layout.dcp, layout.tp);
  if (layout.pp > 1 && layout.dp * layout.cp > 1)
    return "--pp works with --tp, --ep and --dcp, but not with --dp or --cp";
  LayerStack stack(
      {.layout = layout, .kv_shards = layout.dcp, .expire_windows_below = spec.config.max_length});
  const DecoderLayers layers = spec.make_layers(Builder(stack));
  if (stack.layout_error()) return stack.layout_error();
  if (layout.dcp > 1 && !stack.stats().shards_kv())
    return "the model has no full attention, whose KV --dcp would shard";
  if (layout.pp > 1 && stage_edges({spec.config, stack.stats()}, layout.pp).empty())
    return fmt::format("the model has too few layers, or too many that share their keys, for --pp {}",
                       layout.pp);
  if (head_slice(spec.config.vocabulary, layout.tp - 1, layout.tp).count < 1)
    return fmt::format("the model is too narrow for --tp {}", layout.tp);
  if (stack.moe_layers().empty() && layout.ep > 1)
    return fmt::format("--ep is {}, but the model has no experts", layout.ep);
  return std::nullopt;
}

std::optional<RankLayout> suggest_layout(int ranks, const DecoderSpec& spec) {
  for (int tp = ranks; tp > 0; --tp) {
    for (int ep = ranks; ep > 0 && ranks % tp == 0; --ep) {
      for (const RankLayout layout : {RankLayout{tp, ranks / tp, 1, ep}, RankLayout{tp, 1, ranks / tp, ep}}) {
        if (ranks % ep == 0 && !find_layout_error(layout, spec)) return layout;
      }
    }
  }
  return std::nullopt;
}

}  // namespace forerun
