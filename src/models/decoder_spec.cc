#include "models/decoder_spec.h"

#include <algorithm>

namespace forerun {

DecoderSpec decoder_of(const DecoderConfig& config, std::vector<LayerMaker> layers) {
  return {config, [layers = std::move(layers)](const Builder& b) {
            DecoderLayers built;
            const int end = std::min(b.options().end_layer, static_cast<int>(layers.size()));
            for (int i = b.options().first_layer; i < end; ++i) built.push_back(layers[i](b.layer(i)));
            return built;
          }};
}

ModelInfo DecoderSpec::info(const BuildOptions& options) const {
  constexpr int kMaxLength = 1 << 24;
  LayerStack stack(options);
  const DecoderLayers layers = make_layers(Builder(stack));
  ModelInfo info{config, stack.stats()};
  // RoPE scaling may reach beyond max_position_embeddings.
  info.max_length = std::min(info.attention.empty() ? config.max_length : stack.max_length(), kMaxLength);
  return info;
}

std::string ModelInfo::describe() const {
  const auto sliding =
      std::ranges::count_if(attention, [](const AttentionStats& layer) { return layer.window > 0; });
  std::string text =
      fmt::format("{} layers ({} sliding{}), width {}", num_layers, sliding,
                  recurrent_layers > 0 ? fmt::format(", {} recurrent", recurrent_layers) : "", hidden);
  if (!attention.empty()) {
    const AttentionStats& first = attention[0];
    std::string heads = fmt::format("of {} on {} KV heads", first.heads.head_dim, first.heads.kv);
    if (first.mla) heads = fmt::format("on a latent vector of {}", first.mla->kv_lora_rank);
    if (first.mla && first.mla->index_top_k > 0)
      heads += fmt::format(", of the best {} tokens", first.mla->index_top_k);
    text += fmt::format(", {} heads {}, RoPE base {}", first.heads.queries, heads, first.rope_base);
  }
  return moe_layers > 0 ? text + fmt::format(", {} of {} experts", top_k, experts) : text;
}

}  // namespace forerun
