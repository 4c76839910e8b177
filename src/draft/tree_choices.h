#pragma once

#include <vector>

#include "state/tree_shape.h"

namespace forerun {

// From TensorRT-LLM's eagle_choices: each node as the ranks on its way from the root, in any order.
TreeShape shape_from_choices(std::vector<std::vector<int>> choices);

}  // namespace forerun
