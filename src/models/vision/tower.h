#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "image/picture.h"
#include "layers/image_input.h"

// A vision tower turns a *tile*, which is a resized picture or a part of one, into rows of the prompt. Each
// *square* of merge x merge patches gives one row.
namespace forerun {

// Consecutive squares of a tile. A large tile runs in several chunks, so that only its states, queries and KV
// need memory for all patches.
struct PatchChunk {
  Forward f;
  PatchGrid grid;
  const std::uint8_t* pixels;  // of the whole tile
  Matrix states;               // the residual stream
  Matrix queries;
  Matrix rotations;
  KvLayer kv;  // of the whole tile; each layer overwrites it
  AttentionSpace space;
  // The rows of `features` that get this chunk's results.
  DeviceSpan<int> targets;
  Matrix features;

  int squares() const { return targets.size; }
  // Part 0 replaces the placeholders' embeddings, and the others are deepstack's.
  void emit(int part, Matrix rows) const {
    f.enqueue(CopyRowsOp{rows, features.part(part, rows.cols), {.to = targets}});
  }
};

using PatchChunks = std::span<const PatchChunk>;

// One family's layers, from pixels to features.
class TowerLayers {
 public:
  virtual ~TowerLayers() = default;
  virtual void operator()(PatchChunks chunks) const = 0;
};

struct TowerConfig {
  PatchFormat patch;
  int merge = 1;
  int hidden = 0;
  Heads heads;                     // all 0 in a tower without attention
  std::vector<float> frequencies;  // see LayOutPatchesOp
  int text_hidden = 0;
  int max_rows = 0;  // of the largest tile
  ImageInputConfig input;
  // `b` has no prefix of tensor names.
  std::function<std::unique_ptr<TowerLayers>(const Builder& b, const TowerConfig& config)> make_layers;

  int square_edge() const { return merge * patch.edge; }  // in pixels
  int rows_of(PictureSize tile) const { return tile.height / square_edge() * (tile.width / square_edge()); }
  int feature_width() const { return width_of_parts(1 + input.deepstack, text_hidden); }
};

// A tower in one back end. It ignores --quant, and every rank has all of it. A pass reads one tile, so
// batching cannot change a tile's rows.
class VisionTower {
 public:
  // The device memory of a pass, for tiles of up to `max_rows` rows.
  struct Memory {
    Memory(Arena& arena, const VisionTower& tower, int max_rows);

    int patches;
    Workspace workspace;
    Caches no_caches;
    std::uint8_t* pixels;
    DeviceSpan<int> targets;
    Batch batch;  // it has a run for each chunk
    Matrix states;
    Matrix queries;
    Matrix rotations;
    KvLayer kv;
    AttentionSpace space;
  };

  VisionTower(Backend& backend, const TowerConfig& config, Tensors& tensors, const Notify& notify);

  const TowerConfig& config() const { return config_; }
  Backend& backend() const { return stack_.backend(); }
  const LayerStack& stack() const { return stack_; }
  std::size_t bytes() const { return stack_.bytes().device; }

  // `rgb` is the tile, line by line. Its i-th square goes to the row targets[i] of `features`.
  void encode(PictureSize size, std::span<const std::uint8_t> rgb, std::span<const int> targets,
              Matrix features, const Memory& memory) const;

 private:
  int chunk_patches() const;

  TowerConfig config_;
  LayerStack stack_;
  std::unique_ptr<TowerLayers> layers_;
  DeviceSpan<float> frequencies_;
};

}  // namespace forerun
