#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace forerun {

// New values for one tensor, with its name and shape in the model's files.
struct NamedTensor {
  std::string name;
  std::string dtype;  // as safetensors names it: "BF16", "F16", "F32", ...
  std::vector<std::int64_t> shape;
  std::vector<std::byte> data;  // row-major
};

enum class WeightsOf { kModel, kDrafter };

}  // namespace forerun
