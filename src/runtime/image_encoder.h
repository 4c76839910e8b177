#pragma once

#include "models/vision/tower.h"
#include "schedule/plan.h"

namespace forerun {

// The device's side of a round's images: it runs the tower as the scheduler has planned.
class ImageEncoder {
 public:
  ImageEncoder(Arena& arena, const VisionTower& tower, const Limits& limits);

  const ImageGrids& grids() const { return grids_; }

  // Called when a prompt with these tiles takes `slot`.
  void admit(int slot, std::span<const PromptTile> tiles) const;
  ImageRows encode(const ImagePlan& plan);

 private:
  const VisionTower& tower_;
  VisionTower::Memory memory_;
  ImageRows rows_;
  ImageGrids grids_;
  std::vector<Op> sliced_ops_;  // the whole pass over the tile that is being encoded in slices
};

}  // namespace forerun
