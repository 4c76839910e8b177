#pragma once

#include <filesystem>

#include "base/notices.h"
#include "forerun/engine.h"
#include "models/config.h"
#include "checkpoint/tensors.h"

namespace forerun {

class ModelText;

// Never empty.
Notify notifier_of(const EngineOptions& options);

// The model's tensors, with the adapter of --lora if there is one.
std::unique_ptr<Tensors> with_adapter(std::unique_ptr<Tensors> tensors, const EngineOptions& options,
                                      const Notify& notify);
// For ranks to compare. Empty without an adapter.
std::string describe_adapter(const EngineOptions& options);

// Refuses a model that cannot read prompts of options.prompt_form.
void check_prompt_form(const ModelText& text, const EngineOptions& options);

struct ModelFolder {
  std::filesystem::path path;
  ModelConfig config;
};

// Of a folder or a GGUF file. Sources gives the path for a hub id.
ModelFolder open_model_folder(const std::filesystem::path& path);

}  // namespace forerun
