// Qwen3-VL and Qwen3.5: a ViT at the picture's own size, with stretched learnt positions and 2-D RoPE. In
// Qwen3-VL, some earlier layers' states also reach the text model's first layers (deepstack).
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "models/vision/tower_layers.h"
#include "models/vision/vision_spec.h"

namespace forerun {
namespace {

constexpr float kEpsilon = 1e-6F;
constexpr int kMaxAspect = 200;  // as in transformers

struct QwenVisionConfig {
  int side;  // of the table of positions
  int layers;
  TowerLayer<LayerNorm>::Config layer;
  std::vector<int> deepstack;  // the layers whose outputs it takes, in ascending order
};

// Joins each square's patches, with a norm before or after that, and projects them.
struct Merger {
  bool norms_joined;
  LayerNorm norm;
  SquareBuffer joined;
  Projector projector;

  Merger(const Builder& b, const TowerConfig& c, bool after, int width)
      : norms_joined(after),
        norm(b / "norm", {after ? width : c.hidden, kEpsilon}),
        joined(b, c, "joined", after ? SquareBuffer::kF32 : SquareBuffer::kActivations, width),
        projector(b, c, {"linear_fc1", "linear_fc2", width, width, /*has_bias=*/true}) {}

  Matrix operator()(const PatchChunk& chunk) const {
    chunk.f.enqueue(JoinPatchesOp{norms_joined ? chunk.states : norm(chunk.f, chunk.states), joined(chunk)});
    return projector(chunk, norms_joined ? norm(chunk.f, joined(chunk)) : joined(chunk));
  }
};

struct QwenTower final : TowerLayers {
  PatchConvolution patch_embedding;
  SquarePositions positions;
  std::deque<TowerLayer<LayerNorm>> layers;
  Merger merger;
  std::vector<int> deepstack;
  std::deque<Merger> deepstack_mergers;

  QwenTower(const Builder& b, const TowerConfig& tower, const QwenVisionConfig& c)
      : patch_embedding(b / "patch_embed.proj", tower, /*has_bias=*/true, /*has_frames=*/true),
        positions(b / "pos_embed", c.side, tower.hidden),
        merger(b / "merger", tower, false, tower.merge * tower.merge * tower.hidden),
        deepstack(c.deepstack) {
    for (int i = 0; i < c.layers; ++i) layers.emplace_back(b / "blocks" / i, tower, c.layer);
    for (int i = 0; i < std::ssize(deepstack); ++i)
      deepstack_mergers.emplace_back(b / "deepstack_merger_list" / i, tower, true,
                                     tower.merge * tower.merge * tower.hidden);
  }

  void operator()(PatchChunks chunks) const override {
    for (const PatchChunk& chunk : chunks) {
      patch_embedding(chunk);
      positions.add(chunk);
    }
    for (int i = 0, part = 0; i < std::ssize(layers); ++i) {
      layers[i](chunks);
      if (part == std::ssize(deepstack) || deepstack[part] != i) continue;
      for (const PatchChunk& chunk : chunks) chunk.emit(1 + part, deepstack_mergers[part](chunk));
      ++part;
    }
    for (const PatchChunk& chunk : chunks) chunk.emit(0, merger(chunk));
  }
};

// Rounds both edges to multiples of `unit`, and scales the picture if its area then lies outside the range.
PictureSize fit_area(PictureSize picture, int unit, double least, double most) {
  const double height = picture.height;
  const double width = picture.width;
  if (std::max(height, width) / std::min(height, width) > kMaxAspect)
    fail(
        "it is {} x {} pixels, and this model reads no picture that is over {} times as long as wide; crop "
        "it",
        picture.width, picture.height, kMaxAspect);
  const auto in_units = [unit](auto count_of, double h, double w) {
    return PictureSize{static_cast<int>(count_of(h)) * unit, static_cast<int>(count_of(w)) * unit};
  };
  const PictureSize rounded =
      in_units([&](double edge) { return std::nearbyint(edge / unit); }, height, width);
  if (const auto area = static_cast<double>(rounded.pixels()); area > most) {
    const double shrink = std::sqrt(height * width / most);
    return in_units([&](double edge) { return std::max(std::floor(edge / shrink / unit), 1.0); }, height,
                    width);
  } else if (area < least) {
    const double growth = std::sqrt(least / (height * width));
    return in_units([&](double edge) { return std::ceil(edge * growth / unit); }, height, width);
  }
  return rounded;
}

std::vector<int> read_deepstack(const Fields& vision, int layers, int text_layers) {
  const char* key = "deepstack_visual_indexes";
  std::vector<int> indexes;
  for (const Json& entry : *vision.find(key)) {
    const int index = as_integer(entry).value_or(-1);
    if (index <= (indexes.empty() ? -1 : indexes.back()) || index >= layers ||
        std::ssize(indexes) + 1 >= text_layers)
      vision.refuse(key, "ascending layers of the tower, and fewer than the text model has");
    indexes.push_back(index);
  }
  return indexes;
}

VisionSpec read_qwen_vision(const VisionSettings& given, bool has_deepstack) {
  const ConfigFields vision =
      given.vision.with_defaults(R"({"depth": 27, "hidden_size": 1152, "num_heads": 16,
      "intermediate_size": 4304, "hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "spatial_merge_size": 2,
      "temporal_patch_size": 2, "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]})");
  const ConfigFields processor =
      given.processor.with_defaults(kClipDefaults)
          .with_defaults(R"({"size": {"shortest_edge": 3136, "longest_edge": 1003520}})");
  VisionSpec spec = read_common_vision(processor, vision, given.text);
  TowerConfig& tower = spec.tower;
  tower.patch.frames = read_size(vision, "temporal_patch_size", 8);
  tower.merge = read_size(vision, "spatial_merge_size", 4);
  tower.heads = read_tower_heads(vision, "num_heads", tower.hidden);
  tower.frequencies = axial_frequencies(read_rope_base(vision, 10'000), tower.heads.head_dim);
  QwenVisionConfig c{static_cast<int>(std::sqrt(read_size(vision, "num_position_embeddings", 1 << 16))),
                     read_size(vision, "depth", 1024),
                     {.norm = {tower.hidden, kEpsilon},
                      .attention = {.names = {.fused = "qkv", .output = "proj"}, .has_bias = true},
                      .mlp = {.hidden = tower.hidden,
                              .intermediate = read_size(vision, "intermediate_size", kMaxWidth),
                              .gate = std::nullopt,
                              .activation = read_tower_activation(vision, "hidden_act"),
                              .bias = true,
                              .names = {.up = "linear_fc1", .down = "linear_fc2"}},
                      .names = {.attention_norm = "norm1", .attention = "attn", .mlp_norm = "norm2"}}};
  if (has_deepstack) c.deepstack = read_deepstack(vision, c.layers, given.text.num_layers);
  tower.input = {.deepstack = static_cast<int>(c.deepstack.size()), .has_grids = true};
  tower.make_layers = [c](const Builder& b, const TowerConfig& own) {
    return std::make_unique<QwenTower>(b / "model.visual", own, c);
  };

  // The two "edges" are areas. Older files name them min_pixels and max_pixels.
  const auto read_area = [&](const char* old_key, const char* key) -> double {
    return processor.find(old_key) != nullptr ? processor.count(old_key)
                                              : processor.object("size")->count(key);
  };
  const int unit = tower.square_edge();
  const double square = unit * unit;
  const double most = given.max_tokens ? *given.max_tokens * square : read_area("max_pixels", "longest_edge");
  const double least = std::min(read_area("min_pixels", "shortest_edge"), most);
  // Rounding a thin picture's shorter edge up can take it beyond both areas.
  tower.max_rows = static_cast<int>(
      std::min(std::max(most / square, least / square + 2 * std::sqrt(kMaxAspect * most / square) + 1), 1e9));
  spec.tokens = {.marker = "<|image_pad|>"};
  spec.lay_out = [=](PictureSize picture) {
    return ImageLayout{{fit_area(picture, unit, least, most)}, {"", ""}};
  };
  return spec;
}

}  // namespace

VisionSpec read_qwen3_vl_vision(const VisionSettings& given) { return read_qwen_vision(given, true); }
VisionSpec read_qwen3_5_vision(const VisionSettings& given) { return read_qwen_vision(given, false); }

}  // namespace forerun
