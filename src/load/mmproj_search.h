#pragma once

#include <filesystem>
#include <string>

#include "base/notices.h"
#include "io/hub.h"

namespace forerun {

// Finds the mmproj file of the GGUF model in `source`, which must be complete, and downloads it if needed.
// The result is empty if there is none. It is also empty, with a notice, if the files do not fit the model or
// may belong to another. A failed download throws.
std::filesystem::path find_mmproj(Source& source, const Notify& notify);

}  // namespace forerun
