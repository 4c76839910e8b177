#include "checkpoint/stored_files.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/fail.h"

namespace forerun {

RowReader bf16_rows(const Checkpoint& checkpoint, const StoredTensor& tensor, int cols) {
  return [&checkpoint, &tensor, cols](int first, int count, Bf16* out) {
    const std::size_t start = std::size_t{1} * first * cols;
    const std::span target(out, std::size_t{1} * count * cols);
    if (tensor.dtype == "BF16")
      return checkpoint.read(tensor, start * sizeof(Bf16), std::as_writable_bytes(target));
    std::ranges::transform(checkpoint.floats(tensor, start, target.size()), out, to_bf16);
  };
}

bool StoredFiles::is_zero(const StoredTensor& tensor) const {
  return std::ranges::all_of(checkpoint.all<char>(tensor), std::logical_not());
}

const StoredTensor& StoredFiles::take(const std::string& name, const std::vector<std::int64_t>& shape,
                                      const std::set<std::string>& types) {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr)
    fail("{}: the weights lack {}, which config.json calls for; fetch both again", folder, prefix + name);
  if (!types.contains(tensor->dtype)) {
    fail("{}: {} is stored as {}; use weights that have it as {}", folder, prefix + name, tensor->dtype,
         fmt::join(types, " or "));
  }
  if (tensor->shape != shape) {
    fail("{}: {} has the shape [{}], but config.json implies [{}]; they belong to different models", folder,
         prefix + name, fmt::join(tensor->shape, ", "), fmt::join(shape, ", "));
  }
  mark_taken(name);
  return *tensor;
}

std::vector<float> StoredFiles::array(const std::string& name, const std::vector<std::int64_t>& shape) {
  return checkpoint.floats(take(name, shape), 0, elements_in(shape));
}

std::vector<float> StoredFiles::vector(const std::string& name, int size) {
  const StoredTensor* found = find(name);
  std::vector<std::int64_t> shape(found == nullptr ? 1 : std::max<std::size_t>(found->shape.size(), 1), 1);
  shape.back() = size;
  return array(name, shape);
}

}  // namespace forerun
