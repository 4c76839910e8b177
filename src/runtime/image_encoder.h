#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "models/vision_tower.h"
#include "schedule/plan.h"

namespace forerun {

// Gives a round its image rows. It keeps the rows of recent tiles, so that the tower does not read a tile
// again for the next chunk, after a preemption, or under another prefix.
class ImageEncoder {
 public:
  struct Memory {
    Memory(Arena& arena, const VisionTower& tower, int prefill_chunk);

    VisionTower::Memory tower;
    Matrix kept;  // the rows of one tile after another
    ImageRows round;
  };

  ImageEncoder(const VisionTower& tower, const Memory& memory);

  // Enqueues the tower for those of the plan's tiles that are not kept.
  ImageRows encode(const StepPlan& plan);

 private:
  struct Kept {
    std::optional<TileKey> key;
    std::int64_t last_use = 0;
  };

  Matrix rows_of(const TileKey& key, std::span<const std::uint8_t> pixels);

  const VisionTower& tower_;
  const Memory& memory_;
  std::vector<Kept> kept_;
  std::int64_t uses_ = 0;
};

}  // namespace forerun
