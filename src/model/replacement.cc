#include "model/replacement.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/fail.h"

namespace forerun {
namespace {

// Offsets and tables of ids could stop the load that follows.
void check_unchanged(const Checkpoint& checkpoint, const NamedTensor& tensor, const StoredTensor& old) {
  std::vector<std::byte> bytes(old.bytes);
  checkpoint.read(old, 0, bytes);
  if (bytes != tensor.data)
    fail("{} is no weight, and cannot change; start a new engine for that", tensor.name);
}

}  // namespace

void check_replacement(const StoredFiles& files, const NamedTensor& tensor) {
  const StoredTensor* old = files.checkpoint.find(tensor.name);
  if (old == nullptr)
    fail("the weights in {} have no tensor {}; use the names of their files", files.folder, tensor.name);
  if (tensor.shape != old->shape)
    fail("{} has the shape [{}], but must have [{}]", tensor.name, fmt::join(tensor.shape, ", "),
         fmt::join(old->shape, ", "));
  const auto float_bytes = [](const std::string& dtype) {
    return dtype == "F32" ? 4 : dtype == "F16" || dtype == "BF16" ? 2 : 0;
  };
  const int size = float_bytes(tensor.dtype);
  const int old_size = float_bytes(old->dtype);
  if (old_size > 0 ? size == 0 : tensor.dtype != old->dtype)
    fail("{} has the type {}, but must have {}", tensor.name, tensor.dtype,
         old_size > 0 ? "BF16, F16 or F32" : old->dtype);
  if (const std::size_t bytes = old_size > 0 ? old->bytes / old_size * size : old->bytes;
      tensor.data.size() != bytes)
    fail("{} has {} bytes, but its shape and type call for {}", tensor.name, tensor.data.size(), bytes);
  const bool is_offset = tensor.name.ends_with("_offset") || tensor.name.ends_with("_zero_point");
  const auto is_part = [&](const char* part) { return tensor.name.ends_with(part); };
  if (old->dtype == "I32" &&
      std::ranges::any_of(std::array{".qweight", ".qzeros", "_packed", "_zero_point"}, is_part))
    return;
  if (is_offset || (!old->dtype.starts_with('F') && old->dtype != "BF16" && old->dtype != "I8"))
    check_unchanged(files.checkpoint, tensor, *old);
}

}  // namespace forerun
