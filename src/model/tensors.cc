#include "model/tensors.h"

#include <algorithm>
#include <utility>

#include "io/safetensors.h"

namespace forerun {

ExactMatrix Tensors::exact_matrix(const std::string& name, int rows, int cols) {
  if (const std::optional<CodedMatrix> coded = coded_matrix(name, rows, cols)) {
    const auto decode = [read = coded->read, cols](int first, int count, float* out) {
      const std::size_t size = std::size_t{1} * count * cols;
      CodeBuffer buffer(size);
      read(first, count, buffer.rows());
      for (std::size_t i = 0; i < size; ++i) out[i] = buffer.value(i);
    };
    return {decode, true};
  }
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
