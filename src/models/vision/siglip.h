#pragma once

#include "models/vision/tower_layers.h"
#include "models/vision/vision_spec.h"

namespace forerun {

// The SigLIP encoder of SmolVLM and Gemma 3. It reads square tiles of one size, and has no RoPE.
class Siglip {
 public:
  struct Config {
    int side;  // in patches
    int layers;
    TowerLayer<LayerNorm>::Config layer;
  };

  // Also fills in the tower's heads.
  static Config read(const Fields& vision, TowerConfig& tower);

  Siglip(const Builder& b, const TowerConfig& tower, const Config& c);

  // Leaves the normed results in the chunks' states.
  void operator()(PatchChunks chunks) const;

 private:
  PatchConvolution patch_embedding_;
  SquarePositions positions_;
  std::deque<TowerLayer<LayerNorm>> layers_;
  LayerNorm final_norm_;
};

}  // namespace forerun
