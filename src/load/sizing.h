#pragma once

#include "base/notices.h"
#include "draft/draft_model.h"
#include "forerun/engine.h"
#include "models/model.h"
#include "schedule/plan.h"

// Sizes the batch, the context and the KV cache at start-up.
namespace forerun {

constexpr int kMaxCacheTokens = 1 << 30;  // KV cells are indexed by int

// The bytes of a ModelRunner's KV cache and activations, with `blocks` KV blocks. `neural` may be null.
double round_bytes(const Model& model, const DraftModel* neural, Limits limits, int blocks);

// The most rows of a prefill chunk, if memory allows.
int largest_chunk(const Model& model);

// The device's bytes that the model's weights may take beside its rounds. It needs no packed weight.
struct KvRooms {
  double with_least_kv;  // a short context, unless a flag sets one
  double with_ample_kv;
};
KvRooms room_for_weights(const Model& model, const EngineOptions& options, bool has_host_layers);

// The memory report that the command prints, in whole lines.
std::string describe_memory(const Model& model, const DraftModel* neural, const Limits& limits);

// Fits the limits into the memory that is free after the weights are loaded.
Limits choose_limits(const Model& model, const DraftModel* neural, const EngineOptions& options,
                     const Notify& notify);

}  // namespace forerun
