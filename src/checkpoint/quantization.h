#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "io/fields.h"

namespace forerun {

// How codes of 4 or 8 bits lie in words of 32.
enum class Packing { kNone, kAwq, kGptq, kGptqV2, kCompressed };

struct Quantization {
  bool widens_bytes = false;  // 8-bit layers leave their inputs as they are
  Packing packing = Packing::kNone;
  std::vector<int> group_sizes;
};

// Refuses what is not supported. The tensors say which layers are quantised, and how. Returns `widens_bytes`.
bool read_quantization(const Fields& quantization, const std::string& source);

// From config.json, or else from the quantiser's own file beside it.
Quantization quantization_in(const std::filesystem::path& folder);

// A multimodal model's config with the fields of its text_config laid over its own. Any other comes back as
// it is.
Json text_config_of(const Json& config);

}  // namespace forerun
