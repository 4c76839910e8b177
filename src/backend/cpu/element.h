#pragma once

#include "base/views.h"

namespace forerun::cpu {

// The address of an element, for a matrix of any type.
inline void* element(Matrix matrix, int row, int col) {
  return static_cast<char*>(matrix.data) +
         (std::size_t{1} * row * matrix.stride + col) * size_of(matrix.type);
}

}  // namespace forerun::cpu
