#pragma once

#include <string_view>

#include "forerun/request.h"

namespace forerun {

// Parses a static tree, such as [[0], [1], [0, 0]].
TreeChoices read_tree_choices(std::string_view json);

}  // namespace forerun
