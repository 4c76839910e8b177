#include "models/layouts.h"

namespace forerun {

Slice head_slice(int vocabulary, int rank, int ranks) {
  const int each = ceil_div(vocabulary, ranks);
  return {rank * each, std::min(each, vocabulary - rank * each), vocabulary};
}

std::optional<std::string> find_layout_error(const RankLayout& layout, const DecoderSpec& spec) {
  LayerStack stack({.layout = layout});
  const DecoderLayers layers = spec.make_layers(Builder(stack));
  if (stack.layout_error()) return stack.layout_error();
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
