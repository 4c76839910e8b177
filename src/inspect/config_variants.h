#pragma once

#include <string>
#include <utility>
#include <vector>

#include "load/drafter_folder.h"

namespace forerun {

// Variants of a drafter, one for each setting that trainers are known to record wrongly. Each comes with the
// change to config.json that gives it.
using ConfigVariants = std::vector<std::pair<std::string, DrafterFolder>>;
ConfigVariants config_variants(const DrafterFolder& folder, const ModelInfo& target);

}  // namespace forerun
