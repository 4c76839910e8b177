#pragma once

#include <variant>

#include "step/assistant_rules.h"
#include "step/block_rules.h"
#include "step/catch_up_rules.h"
#include "step/commit_rule.h"
#include "step/context_split.h"
#include "step/exchange.h"
#include "step/gating_rules.h"
#include "step/growth.h"
#include "step/lag_rules.h"
#include "step/layout_rules.h"
#include "step/mask_rule.h"
#include "step/recurrent_rules.h"
#include "step/script_rule.h"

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
