// SmolVLM: a picture is cut into square tiles for SigLIP, whose patches a pixel shuffle joins.
#include <cmath>

#include "image/tiling.h"
#include "models/vision/siglip.h"

namespace forerun {
namespace {

constexpr const char* kFence = "<fake_token_around_image>";

struct SmolVlmTower final : TowerLayers {
  Siglip encoder;
  SquareBuffer joined, features;
  Linear projection;

  SmolVlmTower(const Builder& b, const TowerConfig& c, const Siglip::Config& siglip)
      : encoder(b / "model.vision_model", c, siglip),
        joined(b, c, "joined", SquareBuffer::kActivations, c.merge * c.merge * c.hidden),
        features(b, c, "features", SquareBuffer::kF32, c.text_hidden),
        projection(b, "model.connector.modality_projection.proj", c.text_hidden,
                   c.merge * c.merge * c.hidden) {}

  void operator()(PatchChunks chunks) const override {
    encoder(chunks);
    for (const PatchChunk& chunk : chunks) {
      chunk.f.enqueue(JoinPatchesOp{chunk.states, joined(chunk)});
      chunk.emit(0, projection(chunk.f, joined(chunk), features(chunk)));
    }
  }
};

int read_edge(const Fields& fields, const char* key, int usual) {
  constexpr int kLongestEdge = 4096;  // transformers scales no picture beyond this
  const std::optional<Fields> size = fields.object(key);
  return size ? read_size(*size, "longest_edge", kLongestEdge) : usual;
}

ImageLayout lay_out_tiles(const Tiling& tiling, PictureSize picture) {
  const PictureSize grid = tiling.grid_of(picture);
  ImageLayout layout{std::vector(grid.pixels() + 1, PictureSize{tiling.tile, tiling.tile})};
  for (int row = 1; row <= grid.height; ++row) {
    for (int col = 1; col <= grid.width; ++col)
      layout.texts.push_back(
          fmt::format("{}{}<row_{}_col_{}>", row > 1 && col == 1 ? "\n" : "", kFence, row, col));
  }
  layout.texts.push_back(fmt::format("{}{}<global-img>", grid.pixels() > 0 ? "\n\n" : "", kFence));
  layout.texts.emplace_back(kFence);
  return layout;
}

}  // namespace

VisionSpec read_smolvlm_vision(const VisionSettings& given) {
  const ConfigFields vision = given.vision.with_defaults(
      R"({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32, "hidden_act": "gelu_pytorch_tanh"})");
  const ConfigFields processor = given.processor.with_defaults(R"({"resample": 1})");
  VisionSpec spec = read_common_vision(processor, vision, given.text);
  TowerConfig& tower = spec.tower;
  const Siglip::Config siglip = Siglip::read(vision, tower);
  tower.merge = read_size(given.config, "scale_factor", 16, 2);
  if (siglip.side % tower.merge != 0)
    given.config.refuse("scale_factor", "a divisor of a tile's edge in patches");
  tower.make_layers = [siglip](const Builder& b, const TowerConfig& c) {
    return std::make_unique<SmolVlmTower>(b, c, siglip);
  };

  Tiling tiling{.tile = read_edge(processor, "max_image_size", 364),
                .longest_edge = read_edge(processor, "size", 4 * 364),
                .splits = processor.flag("do_image_splitting").value_or(true),
                .filter = spec.filter};
  if (tiling.tile != siglip.side * tower.patch.edge)
    processor.refuse("max_image_size", "the tower's image_size");
  tower.max_rows = tower.rows_of({tiling.tile, tiling.tile});
  if (given.max_tokens) {
    // One tile always shows the whole picture.
    const auto tiles = static_cast<int>(std::sqrt(std::max(*given.max_tokens / tower.max_rows - 1, 1)));
    tiling.longest_edge = std::min(tiling.longest_edge, tiles * tiling.tile);
  }
  spec.tokens = {.marker = "<image>", .others = {kFence}};
  spec.lay_out = [tiling](PictureSize picture) { return lay_out_tiles(tiling, picture); };
  spec.cut = [tiling](const Picture& picture) { return tiling.cut(picture); };
  return spec;
}

}  // namespace forerun
