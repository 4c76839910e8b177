#include "checkpoint/stored_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/fail.h"

namespace forerun {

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
  return checkpoint.floats(take(name, shape), 0,
                           std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
}

std::vector<float> StoredFiles::vector(const std::string& name, int size) {
  const StoredTensor* found = find(name);
  std::vector<std::int64_t> shape(found == nullptr ? 1 : std::max<std::size_t>(found->shape.size(), 1), 1);
  shape.back() = size;
  return array(name, shape);
}

}  // namespace forerun
