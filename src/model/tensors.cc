#include "model/tensors.h"

#include <algorithm>
#include <utility>

#include "io/safetensors.h"

namespace forerun {

ExactMatrix Tensors::exact_matrix(const std::string& name, int rows, int cols) {
  const auto widen = [read = matrix(name, rows, cols), cols](int first, int count, float* out) {
    std::vector<Bf16> values(std::size_t{1} * count * cols);
    read(first, count, values.data());
    for (const Bf16 value : values) *out++ = to_float(value);
  };
  return {widen, format_of(name, cols) != Precision::kBf16};
}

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
