#pragma once

#include <optional>

#include "image/tiling.h"
#include "io/model_files.h"
#include "models/vision_tower.h"

namespace forerun {

// What a model's files say about images.
struct VisionSpec {
  TowerConfig tower;
  Tiling tiling;
  Token placeholder = 0;  // <image>, which is repeated for each row of an image
};

// Nullopt unless Forerun runs this family's tower.
std::optional<VisionSpec> read_vision_spec(const ModelFiles& files, int text_hidden);

}  // namespace forerun
