#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <variant>

#include "draft/assistant_model.h"
#include "draft/block_config.h"
#include "draft/draft_model.h"
#include "draft/eagle_config.h"
#include "forerun/engine.h"
#include "io/hub.h"

namespace forerun {

// A trained drafter or a smaller model, on disk.
struct DrafterFolder {
  std::filesystem::path path;
  std::variant<EagleConfig, BlockConfig, AssistantConfig, DecoderSpec> config;
  std::string prefix;                // of its tensor names
  bool shares_target_files = false;  // true for the target's own MTP layer or DSpark

  mutable std::shared_ptr<Tensors> tensors;  // opened by the first load(), and read again by the next

  std::unique_ptr<DraftModel> load(const Model& target, Tensors& target_tensors,
                                   const DraftOptions& options) const;
};

// The folder that options.draft names or, for "auto", a drafter for these weights. In order of preference:
// one that the user trained, one shipped with Forerun, the model's own MTP layer.
std::optional<DrafterFolder> find_drafter(const EngineOptions& options, const Model& target,
                                          Tensors& target_tensors, const Notify& notify);

// Runs the checks of find_drafter() on configs and headers alone, before any weights are downloaded.
void check_drafter(Source& drafter, const EngineOptions& options, const DecoderSpec& target);

// For --draft auto and mtp: false if the headers of `tensors` show that find_drafter() will find nothing.
// Refuses --draft mtp without an MTP layer.
bool may_find_drafter(const EngineOptions& options, const DecoderSpec& target, const Tensors& tensors);

// Identifies a model's weights: FNV-1a over the final norm, which training changes and most adapters leave
// alone. The trainer computes the same.
std::string fingerprint_of(Tensors& tensors, const DecoderConfig& model);

}  // namespace forerun
