#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "load/drafter_folder.h"
#include "schedule/plan.h"

namespace forerun {

// The neural drafter that options.draft asks for, or null. One that "auto" chooses must not stop the model or
// shorten its context, so it is then left out, with a notice. `source` gets its folder, if it has one.
std::unique_ptr<DraftModel> load_draft_model(const EngineOptions& options, const Model& target,
                                             Tensors& target_tensors, const Notify& notify,
                                             std::optional<DrafterFolder>* source = nullptr);

// False if load_draft_model() is sure to return null. It calls `headers` only if it needs the tensors' names,
// and refuses --draft mtp without an MTP layer.
bool may_load_draft_model(const EngineOptions& options, const ModelConfig& target,
                          const std::function<const Tensors&()>& headers);

// Null for limits without drafts. `neural` may be null.
std::unique_ptr<Drafter> make_drafter(const Model& target, const DraftModel* neural, bool with_lookup,
                                      const Limits& limits);

// Refuses choices that are no tree, or that no neural drafter could follow.
TreeShape static_tree(const TreeChoices& choices, std::optional<int> deepest);
inline std::optional<int> deepest_of(const DraftModel* neural) {
  return neural != nullptr ? std::optional(neural->deepest()) : std::nullopt;
}

// "lookup", "eagle3+lookup" and so on.
std::string drafter_name(const DraftModel* neural, bool with_lookup);

}  // namespace forerun
