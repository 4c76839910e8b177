// Mistral 3: Pixtral, a Llama-like ViT at the picture's own size with 2-D RoPE, then a patch merger and an
// MLP.
#include <cmath>

#include "models/vision/tower_layers.h"
#include "models/vision/vision_spec.h"

namespace forerun {
namespace {

struct PixtralConfig {
  int layers;
  TowerLayer<RmsNorm>::Config layer;
  NormConfig merger_norm;
  Projector::Config projector;
};

struct PixtralTower final : TowerLayers {
  PatchConvolution patch_embedding;
  RmsNorm first_norm;
  std::deque<TowerLayer<RmsNorm>> layers;
  RmsNorm merger_norm;
  SquareBuffer joined, merged, projector_input;
  Linear merger;
  Projector projector;

  PixtralTower(const Builder& b, const TowerConfig& tower, const PixtralConfig& c)
      : patch_embedding(b / "vision_tower.patch_conv", tower, /*has_bias=*/false),
        first_norm(b / "vision_tower.ln_pre", c.layer.norm),
        merger_norm(b / "multi_modal_projector.norm", c.merger_norm),
        joined(b, tower, "joined", SquareBuffer::kActivations, tower.merge * tower.merge * tower.hidden),
        merged(b, tower, "merged", SquareBuffer::kF32, tower.hidden),
        projector_input(b, tower, "merged", SquareBuffer::kActivations, tower.hidden),
        merger(b, "multi_modal_projector.patch_merger.merging_layer", tower.hidden,
               tower.merge * tower.merge * tower.hidden),
        projector(b / "multi_modal_projector", tower, c.projector) {
    for (int i = 0; i < c.layers; ++i)
      layers.emplace_back(b / "vision_tower.transformer.layers" / i, tower, c.layer);
  }

  void operator()(PatchChunks chunks) const override {
    for (const PatchChunk& chunk : chunks) {
      patch_embedding(chunk);
      first_norm.in_place(chunk.f, chunk.states);
    }
    for (const auto& layer : layers) layer(chunks);
    for (const PatchChunk& chunk : chunks) {
      const Forward& f = chunk.f;
      f.enqueue(JoinPatchesOp{merger_norm(f, chunk.states), joined(chunk), /*by_channel=*/true});
      f.enqueue(CopyRowsOp{merger(f, joined(chunk), merged(chunk)), projector_input(chunk)});
      chunk.emit(0, projector(chunk, projector_input(chunk)));
    }
  }
};

// Of a head's usual frequencies, the even ones follow y and the odd ones x.
std::vector<float> pixtral_frequencies(double base, int head_dim) {
  const std::vector<float> usual = plain_rope(base, head_dim).frequencies;
  std::vector<float> frequencies(usual.size());
  for (std::size_t i = 0; i < usual.size(); ++i) frequencies[i % 2 * usual.size() / 2 + i / 2] = usual[i];
  return frequencies;
}

// Shrinks the picture to fit `longest`, and raises both edges to multiples of `unit`.
PictureSize fit_edge(PictureSize picture, int unit, double longest) {
  const double ratio = std::max({picture.height / longest, picture.width / longest, 1.0});
  const auto fitted = [&](int edge) { return round_up(std::max(static_cast<int>(edge / ratio), 1), unit); };
  return {fitted(picture.height), fitted(picture.width)};
}

}  // namespace

VisionSpec read_mistral3_vision(const VisionSettings& given) {
  const ConfigFields outer = given.config.with_defaults(R"({"projector_hidden_act": "gelu"})");
  const ConfigFields vision = given.vision.with_defaults(R"({"hidden_size": 1024, "intermediate_size": 4096,
      "num_hidden_layers": 24, "num_attention_heads": 16, "patch_size": 16, "hidden_act": "gelu"})");
  const ConfigFields processor =
      given.processor.with_defaults(kClipDefaults).with_defaults(R"({"size": {"longest_edge": 1024}})");
  if (outer.integer("vision_feature_layer").value_or(-1) != -1) outer.refuse("vision_feature_layer", "-1");
  VisionSpec spec = read_common_vision(processor, vision, given.text);
  TowerConfig& tower = spec.tower;
  tower.merge = read_size(outer, "spatial_merge_size", 4, 2);
  tower.heads = read_tower_heads(vision, "num_attention_heads", tower.hidden);
  tower.frequencies = pixtral_frequencies(read_rope_base(vision, 10'000), tower.heads.head_dim);
  const ActivationOp::Function activation = read_tower_activation(vision, "hidden_act");
  const PixtralConfig c{read_size(vision, "num_hidden_layers", 1024),
                        {.norm = {tower.hidden, 1e-5F},
                         .mlp = {.hidden = tower.hidden,
                                 .intermediate = read_size(vision, "intermediate_size", kMaxWidth),
                                 .gate = activation == ActivationOp::Function::kSilu ? Gate{} : kGeluGate,
                                 .activation = activation},
                         .names = {"attention_norm", "attention", "ffn_norm", "feed_forward"}},
                        {tower.hidden, given.text.norm.epsilon},
                        {"linear_1", "linear_2", tower.hidden, tower.text_hidden,
                         outer.flag("multimodal_projector_bias").value_or(false),
                         read_tower_activation(outer, "projector_hidden_act")}};
  tower.make_layers = [c](const Builder& b, const TowerConfig& own) {
    return std::make_unique<PixtralTower>(b / "model", own, c);
  };

  const int unit = tower.square_edge();
  const int longest = given.max_tokens
                          ? static_cast<int>(std::sqrt(*given.max_tokens)) * unit
                          : read_size(processor.object("size").value_or(processor), "longest_edge", 8192);
  tower.max_rows = ceil_div(longest, unit) * ceil_div(longest, unit);
  spec.tokens = {.marker = "[IMG]", .line_break = "[IMG_BREAK]", .others = {"[IMG_END]"}};
  spec.lay_out = [=](PictureSize picture) {
    return ImageLayout{{fit_edge(picture, unit, longest)}, {"", "[IMG_END]"}};
  };
  return spec;
}

}  // namespace forerun
