#include "checkpoint/tensors.h"

#include <algorithm>
#include <utility>

#include "io/safetensors.h"

namespace forerun {

FloatReader float_rows(const Checkpoint& checkpoint, const StoredTensor& tensor, int cols) {
  return [&checkpoint, &tensor, cols](int first, int count, float* out) {
    std::ranges::copy(checkpoint.floats(tensor, std::size_t{1} * first * cols, std::size_t{1} * count * cols),
                      out);
  };
}

RowReader in_bf16(FloatReader read, int cols) {
  return [read = std::move(read), cols](int first, int count, Bf16* out) {
    std::vector<float> values(std::size_t{1} * count * cols);
    read(first, count, values.data());
    for (const float value : values) *out++ = to_bf16(value);
  };
}

}  // namespace forerun
