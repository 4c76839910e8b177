#pragma once

#include "forerun/weights.h"
#include "model/stored_files.h"

namespace forerun {

// Refuses a tensor that could not stand in for the stored one of its name.
void check_replacement(const StoredFiles& files, const NamedTensor& tensor);

}  // namespace forerun
