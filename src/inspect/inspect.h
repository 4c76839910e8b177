#pragma once

#include <string>

#include "forerun/engine.h"

namespace forerun {

// The report of `forerun inspect`: the model, its memory, and the drafter's acceptance by depth on a few
// prompts. A trained drafter is also tried with the settings that trainers are known to record wrongly.
std::string inspect(const EngineOptions& options);

}  // namespace forerun
