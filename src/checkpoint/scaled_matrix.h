#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "checkpoint/stored_files.h"
#include "checkpoint/tensors.h"

namespace forerun {

// A matrix that is stored as bytes, int8 or FP8, with a scale for each block of them.
struct ScaledMatrix {
  int rows = 0;
  int cols = 0;
  bool is_fp8 = false;
  std::function<void(int first, int count, std::uint8_t* rows)> read;
  int block_rows = 1;
  int block_cols = 0;
  std::vector<float> scales;

  FloatReader values() const;
  ByteReader as_stored() const;
};

bool is_scaled(const StoredFiles& files, const std::string& name);
ScaledMatrix open_scaled_matrix(StoredFiles& files, const std::string& name, int rows, int cols,
                                const Notify& notify);

}  // namespace forerun
