#pragma once

#include <memory>

#include "base/notices.h"
#include "draft/draft_model.h"
#include "forerun/engine.h"
#include "models/model.h"
#include "schedule/plan.h"

// The choices that an engine makes at start-up, so that users need not.
namespace forerun {

constexpr int kMaxCacheTokens = 1 << 30;  // a cell is an int

// What the rounds of a generator take, with so many blocks. `neural` may be null.
double round_bytes(const Model& model, const DraftModel* neural, Limits limits, int blocks);

// Whole lines, for people.
std::string describe_memory(const Model& model, const DraftModel* neural, const Limits& limits);

// Sized for the memory that the model has left free. The length limit does not depend on the drafter.
Limits choose_limits(const Model& model, const DraftModel* neural, const EngineOptions& options,
                     const Notify& notify);

}  // namespace forerun
