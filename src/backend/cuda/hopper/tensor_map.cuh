#pragma once

#include <cuda.h>

namespace forerun::cuda {

struct RawMatrix {
  void* data;
  int rows;
  int cols;
  int stride;
};

// Describes a matrix for copy_box(). A box has `box_rows` swizzled lines of 128 bytes.
CUtensorMap describe_lines(RawMatrix matrix, int element_bytes, int box_rows);

}  // namespace forerun::cuda
