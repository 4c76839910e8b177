#pragma once

#include <string>
#include <utility>
#include <vector>

#include "load/drafter_folder.h"

namespace forerun {

// The drafter with each setting that trainers are known to record wrongly, and the change to config.json that
// gives it.
using Wirings = std::vector<std::pair<std::string, DrafterFolder>>;
Wirings other_wirings(const DrafterFolder& folder, const ModelConfig& target);

}  // namespace forerun
