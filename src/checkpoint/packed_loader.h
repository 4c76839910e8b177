#pragma once

#include "checkpoint/packed_matrix.h"
#include "checkpoint/stored_files.h"

namespace forerun {

// Whether the matrix is stored as AWQ, GPTQ or compressed-tensors pack it.
bool is_packed(const StoredFiles& files, const std::string& name);

// Finds and checks the tensors that make up a checkpoint's packed matrices.
class PackedLoader {
 public:
  MatrixSource open(StoredFiles& files, const std::string& name, MatrixShape shape, const Notify& notify);

 private:
  Quantization quantization_;  // read when the first matrix is opened
  OnDemand<PackedMatrix::Loaded> loaded_;
};

}  // namespace forerun
