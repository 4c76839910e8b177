#pragma once

#include <filesystem>

#include "base/notices.h"
#include "forerun/engine.h"
#include "model/config.h"

namespace forerun {

// Never empty.
Notify notifier_of(const EngineOptions& options);

struct ModelFolder {
  std::filesystem::path path;
  ModelConfig config;
};

// Downloads the model if need be. Its config comes first, so that an unsupported model costs no weights.
ModelFolder open_model_folder(const EngineOptions& options, bool with_weights);

}  // namespace forerun
