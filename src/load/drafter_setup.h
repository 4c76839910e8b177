#pragma once

#include <memory>
#include <optional>

#include "draft/draft_model.h"
#include "forerun/engine.h"
#include "schedule/plan.h"

namespace forerun {

// Starts the drafter of an engine: the neural one, or lookup if that is null. Returns null if the limits
// allow no drafts.
std::unique_ptr<Drafter> make_drafter(const Model& target, const DraftModel* neural, bool with_lookup,
                                      const Limits& limits);

// Builds and checks a static tree. `deepest` is the neural drafter's maximum depth, if there is one.
TreeShape static_tree(const TreeChoices& choices, std::optional<int> deepest);
inline std::optional<int> deepest_of(const DraftModel* neural) {
  return neural != nullptr ? std::optional(neural->deepest()) : std::nullopt;
}

// "lookup", "eagle3+lookup" and so on.
std::string drafter_name(const DraftModel* neural, bool with_lookup);

}  // namespace forerun
