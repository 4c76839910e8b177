#pragma once

#include <variant>

#include "ops/speculate/assistant.h"
#include "ops/speculate/block_draft.h"
#include "ops/speculate/accepted_rows.h"
#include "ops/speculate/accept.h"
#include "ops/layer/context_parallel.h"
#include "ops/layer/moe_dispatch.h"
#include "ops/layer/gating.h"
#include "ops/speculate/expand_tree.h"
#include "ops/speculate/unread_tokens.h"
#include "ops/speculate/build_batch.h"
#include "ops/speculate/mask_batch.h"
#include "ops/layer/delta_net.h"
#include "ops/speculate/scripted_draft.h"

namespace forerun {

// Bookkeeping, written once: a CPU loops over a rule's operator(), and a GPU launches it. A rule that
// takes a team is called once, with the count.
using Rule =
    std::variant<GrantBlock, PlantRoot, SizeRun, PlaceRuns, LayOutRow, FillRotations, Commit, GrowFromScript,
                 StartGrowth, SizeCatchUp, TraceCatchUp, LayOutMasks, SizeLag, CloseLag, LayOutBlock,
                 TraceBlock, Convolve, MixMarkov, GroupByExpert, MaskOldRows, KeepOwnChoices, SplitRuns,
                 SplitRows, MapToWindows, LinkLevel, ScaleChoices, LayOutAtRoot>;

template <class Step>
concept TeamRule = requires(const Step& step, SoloTeam& team) { step(team, 0); };

}  // namespace forerun
