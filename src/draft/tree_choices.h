#pragma once

#include <vector>

#include "state/tree_shape.h"

namespace forerun {

// Reads a static tree in the form of TensorRT-LLM's eagle_choices: a node is its path of top-k ranks.
TreeShape shape_from_choices(std::vector<std::vector<int>> choices);

}  // namespace forerun
