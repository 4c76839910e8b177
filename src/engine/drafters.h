#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "draft/eagle_drafter.h"
#include "forerun/engine.h"
#include "schedule/plan.h"

namespace forerun {

struct DrafterFolder {
  std::filesystem::path path;
  EagleConfig config;

  // `wiring` is the folder's own config, or a variant of it.
  std::unique_ptr<EagleModel> load(const Model& target, Tensors& target_tensors,
                                   const EagleConfig& wiring) const;
};

// The trained drafter that options.draft names or, for "auto", one that was made for these weights: the
// user's own before one that comes with Forerun.
std::optional<DrafterFolder> find_trained_drafter(const EngineOptions& options, const Model& target,
                                                  Tensors& target_tensors, const Notify& notify);

// Both steps. Null if there is none. One that nobody asked for must not stop the model or shorten its
// context, so it is then left out, with a notice.
std::unique_ptr<EagleModel> load_trained_drafter(const EngineOptions& options, const Model& target,
                                                 Tensors& target_tensors, const Notify& notify);

// Null for limits without drafts. `trained` may be null.
std::unique_ptr<Drafter> make_drafter(const Model& target, const EagleModel* trained, bool with_lookup,
                                      const Limits& limits);

// Refuses choices that are no tree, or that no trained drafter could follow.
TreeShape static_tree(const TreeChoices& choices, const EagleModel* trained);

// "lookup", "eagle3+lookup" and so on.
std::string drafter_name(const EagleModel* trained, bool with_lookup);

}  // namespace forerun
