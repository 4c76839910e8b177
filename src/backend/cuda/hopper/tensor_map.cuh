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
// The same for bf16 rows that consist of heads of `width` elements. A box has a line for each of its rows and
// heads.
CUtensorMap describe_heads(RawMatrix matrix, int width, int box_heads, int box_rows);

}  // namespace forerun::cuda
