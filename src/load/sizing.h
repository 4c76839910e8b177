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

// The bytes of a ModelRunner's KV cache and activations, with so many blocks. `neural` may be null.
double round_bytes(const Model& model, const DraftModel* neural, Limits limits, int blocks);

// The memory report that the command prints, in whole lines.
std::string describe_memory(const Model& model, const DraftModel* neural, const Limits& limits);

// Chooses the batch, the context and the KV cache's size for the memory that the weights have left free.
Limits choose_limits(const Model& model, const DraftModel* neural, const EngineOptions& options,
                     const Notify& notify);

}  // namespace forerun
