// Gemma 3: SigLIP on the picture squeezed into a square, then average pooling and a projection.
#include <cmath>

#include "models/vision/siglip.h"

namespace forerun {
namespace {

struct Gemma3Tower final : TowerLayers {
  Siglip encoder;
  SquareBuffer pooled, features;
  RmsNorm norm;
  WeightPtr projection;

  Gemma3Tower(const Builder& b, const TowerConfig& c, const Siglip::Config& siglip)
      : encoder(b / "vision_tower", c, siglip),
        pooled(b, c, "pooled", SquareBuffer::kF32, c.hidden),
        features(b, c, "features", SquareBuffer::kF32, c.text_hidden),
        norm(b / "multi_modal_projector.mm_soft_emb_norm", {c.hidden, siglip.layer.norm.epsilon, 1}) {
    // The projection is stored as [input, output].
    b.on_load([this, b, inputs = c.hidden, outputs = c.text_hidden](WeightLoader& loader) {
      const MatrixSource stored = matrix_from_floats(
          loader.array(b.name("multi_modal_projector.mm_input_projection_weight"), {inputs, outputs}),
          outputs);
      loader.pack_later(projection, WeightLoader::as_bf16(transpose_each(stored, inputs)));
    });
  }

  void operator()(PatchChunks chunks) const override {
    encoder(chunks);
    for (const PatchChunk& chunk : chunks) {
      chunk.f.enqueue(AveragePatchesOp{chunk.states, pooled(chunk)});
      chunk.f.enqueue(MatmulOp{norm(chunk.f, pooled(chunk)), *projection, features(chunk)});
      chunk.emit(0, features(chunk));
    }
  }
};

}  // namespace

VisionSpec read_gemma3_vision(const VisionSettings& given) {
  const ConfigFields vision = given.vision.with_defaults(
      R"({"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh"})");
  VisionSpec spec =
      read_common_vision(given.processor.with_defaults(R"({"resample": 2})"), vision, given.text);
  TowerConfig& tower = spec.tower;
  const Siglip::Config siglip = Siglip::read(vision, tower);
  tower.max_rows = read_size(given.config, "mm_tokens_per_image", 4096, 256);
  const auto squares = static_cast<int>(std::sqrt(tower.max_rows));
  if (squares * squares != tower.max_rows || siglip.side % squares != 0)
    given.config.refuse("mm_tokens_per_image", "the square of a divisor of the tower's edge in patches");
  tower.merge = siglip.side / squares;
  tower.input.is_bidirectional = true;
  tower.make_layers = [siglip](const Builder& b, const TowerConfig& c) {
    return std::make_unique<Gemma3Tower>(b / "model", c, siglip);
  };
  spec.tokens = {.marker = "<start_of_image>",
                 .placeholder = "<image_soft_token>",
                 .others = {"<end_of_image>"},
                 .margin = "\n\n"};
  spec.lay_out = [edge = siglip.side * tower.patch.edge](PictureSize) {
    return ImageLayout{{{edge, edge}}, {"<start_of_image>", "<end_of_image>"}};
  };
  return spec;
}

}  // namespace forerun
