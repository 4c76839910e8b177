#pragma once

#include <filesystem>

#include "base/notices.h"
#include "checkpoint/tensors.h"
#include "forerun/engine.h"
#include "load/model_text.h"
#include "models/decoder_spec.h"

namespace forerun {

// options.on_notice, or a function that does nothing.
Notify notifier_of(const EngineOptions& options);

// The model's tensors, with the adapter of --lora if there is one.
std::unique_ptr<Tensors> with_adapter(std::unique_ptr<Tensors> tensors, const EngineOptions& options,
                                      const Notify& notify);
// A fingerprint of the adapter, for ranks to compare. Empty without one.
std::string describe_adapter(const EngineOptions& options);

struct ModelFolder {
  std::filesystem::path path;
  DecoderSpec spec;
};

// Reads the config of a folder or a GGUF file. For a hub id, Sources gives the path.
ModelFolder open_model_folder(const std::filesystem::path& path);

}  // namespace forerun
