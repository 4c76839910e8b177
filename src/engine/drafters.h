#pragma once

#include <memory>

#include "draft/eagle_drafter.h"
#include "forerun/engine.h"
#include "schedule/plan.h"

namespace forerun {

// The trained drafter that options.draft names or, for "auto", one that was made for these weights: the
// user's own before one that comes with Forerun. Null if there is none.
std::unique_ptr<EagleModel> load_trained_drafter(const EngineOptions& options, const Model& target,
                                                 Tensors& target_tensors, const Notify& notify);

// Null for limits without drafts. `trained` may be null.
std::unique_ptr<Drafter> make_drafter(const Model& target, const EagleModel* trained, bool with_lookup,
                                      const Limits& limits);

// "lookup", "eagle3+lookup" and so on.
std::string drafter_name(const EagleModel* trained, bool with_lookup);

}  // namespace forerun
