#pragma once

#include "layers/forward.h"

namespace forerun {

// How a text model takes in the rows of its vision tower.
struct ImageInputConfig {
  // Deepstack: a row has a part for each of the first layers, which is added after that layer.
  int deepstack = 0;
  bool is_bidirectional = false;  // some layers see whole images, so an image must lie in one prefill chunk
  bool has_grids = false;         // M-RoPE needs the images' shapes
  Token stand_in = -1;            // see FindImageRowsOp
  Token placeholder = -1;
};

// The images of a forward pass.
class ImageInput {
 public:
  ImageInput(Arena& arena, const ImageInputConfig& config, int max_rows);

  const ImageInputConfig& config() const { return config_; }

  // The part of find_rows() that gives the placeholders tokens which the embedding has.
  void replace_placeholders(const Forward& f, const ImageRows& images) const {
    f.enqueue(FindImageRowsOp{images, f.batch, config_.stand_in, found_});
  }
  // Call it after Forward::map_to_own_blocks(), and before anything reads the tokens. `f` then points into
  // this object.
  void find_rows(Forward& f, const ImageRows& images);
  // Replaces the placeholders' embeddings if `layers` is 0. After that many layers, it adds a deepstack part.
  void place(const Forward& f, int layers, Matrix residual) const;

 private:
  ImageInputConfig config_;
  Matrix features_;
  DeviceSpan<ImageRow> found_;
  Batch widened_;
  Batch windowed_;
};

}  // namespace forerun
