#pragma once

#include <cstdint>
#include <span>

#include "step/draft_tree.h"
#include "text/constraint.h"

// A grammar over a tree. Both leave the constraint at the root, where they find it.
namespace forerun {

// Fills a mask for each node. Those of illegal drafts stay as they are: their parents' masks reject them.
void fill_masks(Constraint& constraint, const DraftTree& tree, std::span<std::uint32_t> masks);

// Removes the illegal drafts.
void prune(Constraint& constraint, DraftTree& tree);

}  // namespace forerun
