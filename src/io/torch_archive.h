#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "forerun/weights.h"

namespace forerun {

inline constexpr const char* kTorchArchiveFile = "pytorch_model.bin";

// Reads a dict of tensors that torch.save wrote, all into memory, and makes them row-major whatever their
// strides were. Nothing in the file is executed.
std::map<std::string, NamedTensor> read_torch_archive(const std::filesystem::path& path);

}  // namespace forerun
