#pragma once

#include "checkpoint/stored_files.h"
#include "forerun/weights.h"

namespace forerun {

// Tensors::replace() for safetensors. Experts may also come stacked, as in a `transformers` state dict.
void update_tensors(StoredFiles& files, std::vector<NamedTensor> tensors);

}  // namespace forerun
