#pragma once

#include <optional>

#include "forerun/engine.h"

namespace forerun {

constexpr int kMaxPrefillChunk = 1 << 16;

void check_range(const char* flag, std::optional<int> value, int least, int most);

// Refuses options that are wrong on any machine, before anything is downloaded or loaded.
void check_options(const EngineOptions& options);

}  // namespace forerun
