#pragma once

#include <variant>

#include "step/ops/cache_rules.h"
#include "step/ops/drafter_rules.h"
#include "step/ops/sampling_rules.h"
#include "step/ops/tree_rules.h"
#include "step/ops/verify_rules.h"

namespace forerun::ops {

// A struct, so that backend.h can declare it without these files.
struct Rule {
  std::variant<LayOutTrees, LayOutLevel, PackSlots, CatchUp, DropRejected, PadRejected, Verify, Truncate,
               SampleKeyed, RejectChains, CommitCells, CompactCache<WideUnit>, CompactCache<char>, PlanBatch,
               NoteOutcomes>
      step;
};

}  // namespace forerun::ops
