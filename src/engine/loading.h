#pragma once

#include <filesystem>

#include "base/notices.h"
#include "forerun/engine.h"
#include "model/config.h"
#include "model/tensors.h"

namespace forerun {

// Never empty.
Notify notifier_of(const EngineOptions& options);

// The folder or GGUF file of a model or drafter, downloaded if need be.
std::filesystem::path fetch(const std::string& name, const EngineOptions& options, bool with_weights,
                            bool or_torch_archive = false);

// The model's tensors, with the adapter of --lora if there is one.
std::unique_ptr<Tensors> with_adapter(std::unique_ptr<Tensors> tensors, const EngineOptions& options,
                                      const Notify& notify);
// For ranks to compare. Empty without an adapter.
std::string describe_adapter(const EngineOptions& options);

struct ModelFolder {
  std::filesystem::path path;
  ModelConfig config;
};

// Downloads the model if need be. Its config comes first, so that an unsupported model costs no weights.
ModelFolder open_model_folder(const EngineOptions& options, bool with_weights);

}  // namespace forerun
