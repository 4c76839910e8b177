#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <span>

#include "layers/gqa_attention.h"
#include "layers/layer_norm.h"
#include "layers/mlp.h"
#include "models/config_fields.h"

namespace forerun {

struct TowerConfig {
  int tile = 0;   // the edge of the square that the tower reads, in pixels
  int patch = 0;  // the edge of a patch, in pixels
  int merge = 0;  // the connector joins squares of merge x merge patches into one row
  int hidden = 0;
  int layers = 0;
  int text_hidden = 0;
  NormConfig norm;
  GqaConfig attention;
  MlpConfig mlp;
  // The tower's input is byte * gain + offset, by channel.
  std::array<float, 3> gain{};
  std::array<float, 3> offset{};

  int grid() const { return tile / patch; }
  int patches() const { return grid() * grid(); }
  int rows() const { return patches() / (merge * merge); }  // the prompt rows of one tile
  std::size_t tile_bytes() const { return std::size_t{3} * tile * tile; }
};

// Reads `vision_config`. The caller fills in `gain` and `offset`.
TowerConfig read_siglip(const ConfigFields& given, int merge, int text_hidden);

// SigLIP with Idefics3's connector, as in SmolVLM. Its weights stay in bf16, and every rank has all of them.
// A pass reads one tile, so batching cannot change a tile's rows.
class VisionTower {
 public:
  // The device memory of a pass.
  struct Memory {
    Memory(Arena& arena, const VisionTower& tower);

    Caches caches;
    Workspace workspace;
    Batch causal;
    Batch whole;  // as in LayOutPromptsOp
    DeviceSpan<Token> tokens;
    DeviceSpan<int> merged_patches;  // [place in the square, row]: the patch that goes there
    Matrix pixels;
    Matrix patches;
    Matrix states;
    Matrix norm_input;
    Matrix merged;
  };

  VisionTower(Backend& backend, const TowerConfig& config, Tensors& tensors, const Notify& notify);

  const TowerConfig& config() const { return config_; }
  Backend& backend() const { return stack_.backend(); }
  std::size_t bytes() const { return stack_.bytes(); }

  // `tile` is RGB, row by row. `out` gets config().rows() rows in fp32.
  void encode(std::span<const std::uint8_t> tile, const Memory& memory, Matrix out) const;

 private:
  struct Layer {
    Layer(const Builder& b, const TowerConfig& c);

    LayerNorm attention_norm;
    GqaAttention attention;
    LayerNorm mlp_norm;
    Mlp mlp;
  };

  void upload_patches(std::span<const std::uint8_t> tile, Matrix pixels) const;

  TowerConfig config_;
  LayerStack stack_;
  Linear patch_embedding_;
  Matrix positions_;
  std::deque<Layer> layers_;
  LayerNorm final_norm_;
  Linear projection_;
};

}  // namespace forerun
