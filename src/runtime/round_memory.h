#pragma once

#include <optional>
#include <vector>

#include "backend/arena.h"
#include "draft/drafter.h"
#include "models/model.h"
#include "runtime/image_encoder.h"
#include "schedule/plan.h"

namespace forerun {

RoundSizes sizes_of(const Limits& limits);

// What a round keeps from its drafting to its commit, while other rounds pass through the pipeline.
struct Lane {
  Activations activations;
  DeviceSpan<DraftTree> trees;
  Batch batch;
  AuxHiddenStates aux;  // the last stage has its drafter's
};

// All the device memory that rounds use, allocated once.
struct RoundMemory {
  RoundMemory(Arena& arena, const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens);

  std::vector<Lane> lanes;  // one for each pipeline stage
  Sequences sequences;
  DeviceSpan<BlockGrant> grants;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftControl> control;
  DeviceSpan<BatchTotals> totals;
  Caches caches;
  DeviceSpan<SampledToken> samples;
  void* sample_scratch;
  DeviceTable<std::uint32_t> masks;
  DeviceSpan<Outcome> outcomes;
  DeviceSpan<Score> scores;
  std::optional<ImageEncoder> images;
};

// Where the prefix cache's entries lie. `drafter` may be null.
std::vector<CacheRegion> regions_of(const RoundMemory& memory, const Drafter* drafter);

}  // namespace forerun
