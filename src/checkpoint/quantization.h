#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "io/fields.h"

namespace forerun {

// How 4-bit or 8-bit codes are packed into 32-bit words. See PackedLayout.
enum class Packing { kNone, kAwq, kGptq, kGptqV2, kCompressed };

struct Quantization {
  bool widens_bytes = false;  // 8-bit weights with unquantised activations, so they run in bf16
  Packing packing = Packing::kNone;
  std::vector<int> group_sizes;
};

// Reads a quantization_config, and refuses unsupported methods. The tensors tell which layers are quantised.
Quantization read_quantization(const Fields& quantization, const std::string& source);

// Reads config.json's quantization_config, or else AutoGPTQ's or AutoAWQ's own config file.
Quantization quantization_in(const std::filesystem::path& folder);

// Refuses unsupported methods in ModelOpt's own config file, if the folder has one.
void check_modelopt_file(const std::filesystem::path& folder);

// Merges a multimodal model's text_config into the top level of its config.
Json text_config_of(const Json& config);

}  // namespace forerun
