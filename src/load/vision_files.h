#pragma once

#include <optional>

#include "forerun/engine.h"
#include "models/vision/vision_spec.h"

namespace forerun {

// The vision files of options.model, which is a local path. Nullopt unless the model has a tower that Forerun
// runs. A GGUF model's is in options.mmproj. Throws Error if the tower's settings are missing or damaged.
std::optional<VisionFiles> find_vision_files(const EngineOptions& options);

}  // namespace forerun
