#pragma once

#include "forerun/weights.h"
#include "checkpoint/stored_files.h"

namespace forerun {

// Tensors::replace(). Experts may also come as `transformers` has them in memory.
void replace_in(StoredFiles& files, std::vector<NamedTensor> tensors);

}  // namespace forerun
