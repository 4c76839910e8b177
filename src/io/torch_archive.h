#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace forerun {

inline constexpr const char* kTorchArchiveFile = "pytorch_model.bin";

// A tensor from the archive, made row-major and little-endian whatever its strides were.
struct ArchivedTensor {
  std::string dtype;  // as safetensors names it: "F32", "F16", "BF16", "I64" or "BOOL"
  std::vector<std::int64_t> shape;
  std::vector<std::byte> data;
};

// Reads a dict of tensors that torch.save wrote, all into memory. Nothing in the file is executed.
std::map<std::string, ArchivedTensor> read_torch_archive(const std::filesystem::path& path);

}  // namespace forerun
