#pragma once

#include <variant>

#include "ops/interop/cache.h"
#include "ops/interop/drafting.h"
#include "ops/interop/sampling.h"
#include "ops/interop/trees.h"
#include "ops/interop/verify.h"

namespace forerun::ops {

// A struct, so that backend.h can declare it without these files.
struct Rule {
  std::variant<LayOutTrees, LayOutLevel, PackSlots, CatchUp, DropRejected, PadRejected, Verify, Truncate,
               SampleKeyed, RejectChains, CommitCells, CompactCache<WideUnit>, CompactCache<char>, PlanBatch,
               NoteOutcomes>
      step;
};

}  // namespace forerun::ops
