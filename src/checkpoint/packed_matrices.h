#pragma once

#include "checkpoint/packed_matrix.h"
#include "checkpoint/stored_files.h"

namespace forerun {

bool is_packed(const StoredFiles& files, const std::string& name);

// Finds the tensors that make up the packed matrices of one checkpoint.
class PackedMatrices {
 public:
  PackedMatrix open(StoredFiles& files, const std::string& name, int rows, int cols, int stacked = 0);

 private:
  Quantization quantization_;  // read for the first matrix
  OnDemand<PackedMatrix::Held> held_;
};

}  // namespace forerun
