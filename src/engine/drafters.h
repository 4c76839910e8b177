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
#include "schedule/plan.h"

namespace forerun {

// A trained drafter or a smaller model, on disk.
struct DrafterFolder {
  std::filesystem::path path;
  std::variant<EagleConfig, BlockConfig, AssistantConfig, ModelConfig> config;
  std::string prefix;  // of its tensors, if they lie among the target's

  mutable std::shared_ptr<Tensors> tensors;  // opened by the first load(), and read again by the next

  std::unique_ptr<DraftModel> load(const Model& target, Tensors& target_tensors, Precision precision) const;
};

// The folder that options.draft names or, for "auto", a drafter that was made for these weights: the user's
// own before one that comes with Forerun, and those before the model's own MTP layer.
std::optional<DrafterFolder> find_drafter(const EngineOptions& options, const Model& target,
                                          Tensors& target_tensors, const Notify& notify);

// The neural drafter that options.draft asks for, or null. One that "auto" chooses must not stop the model or
// shorten its context, so it is then left out, with a notice. `source` gets its folder, if it has one.
std::unique_ptr<DraftModel> load_draft_model(const EngineOptions& options, const Model& target,
                                             Tensors& target_tensors, const Notify& notify,
                                             std::optional<DrafterFolder>* source = nullptr);

// Null for limits without drafts. `neural` may be null.
std::unique_ptr<Drafter> make_drafter(const Model& target, const DraftModel* neural, bool with_lookup,
                                      const Limits& limits);

// Refuses choices that are no tree, or that no neural drafter could follow.
TreeShape static_tree(const TreeChoices& choices, const DraftModel* neural);

// FNV-1a over the final norm, which training changes and adapters leave alone. The trainer computes the same.
std::string fingerprint_of(Tensors& tensors, int hidden);

// "lookup", "eagle3+lookup" and so on.
std::string drafter_name(const DraftModel* neural, bool with_lookup);

}  // namespace forerun
