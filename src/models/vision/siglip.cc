#include "models/vision/siglip.h"

namespace forerun {

Siglip::Config Siglip::read(const Fields& vision, TowerConfig& tower) {
  const int edge = read_size(vision, "image_size", 2048, 224);
  if (edge % tower.patch.edge != 0) vision.refuse("image_size", "a multiple of patch_size");
  tower.heads = read_tower_heads(vision, "num_attention_heads", tower.hidden);
  tower.frequencies.assign(tower.heads.head_dim / 2, 0);
  return {edge / tower.patch.edge,
          read_size(vision, "num_hidden_layers", 1024, 12),
          {.norm = {tower.hidden, static_cast<float>(vision.positive("layer_norm_eps", 1e-6))},
           .attention = {.names = {.output = "out_proj"}, .has_bias = true},
           .mlp = {.hidden = tower.hidden,
                   .intermediate = read_size(vision, "intermediate_size", kMaxWidth, 3072),
                   .gate = std::nullopt,
                   .activation = read_tower_activation(vision, "hidden_act"),
                   .bias = true,
                   .names = {.up = "fc1", .down = "fc2"}},
           .names = {.attention_norm = "layer_norm1", .mlp_norm = "layer_norm2"}}};
}

Siglip::Siglip(const Builder& b, const TowerConfig& tower, const Config& c)
    : patch_embedding_(b / "embeddings.patch_embedding", tower, /*has_bias=*/true),
      positions_(b / "embeddings.position_embedding", c.side, tower.hidden),
      final_norm_(b / "post_layernorm", c.layer.norm) {
  for (int i = 0; i < c.layers; ++i) layers_.emplace_back(b / "encoder.layers" / i, tower, c.layer);
}

void Siglip::operator()(PatchChunks chunks) const {
  for (const PatchChunk& chunk : chunks) {
    patch_embedding_(chunk);
    positions_.add(chunk);
  }
  for (const auto& layer : layers_) layer(chunks);
  for (const PatchChunk& chunk : chunks) final_norm_.in_place(chunk.f, chunk.states);
}

}  // namespace forerun
