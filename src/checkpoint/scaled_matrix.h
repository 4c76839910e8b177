#pragma once

#include "checkpoint/stored_files.h"

namespace forerun {

// Matrices in int8 or FP8, with a scale per tensor, per row, or in FP8 per block of 128 x 128.
bool is_scaled(const StoredFiles& files, const std::string& name);
MatrixSource open_scaled_matrix(StoredFiles& files, const std::string& name, int rows, int cols,
                                const Notify& notify);

}  // namespace forerun
