#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "ops/codes.h"

namespace forerun {

// The decoder for one of GGUF's quantised types, such as Q4_K.
struct BlockCoding {
  std::string_view type;
  CodeFormat format;
  void (*decode)(std::span<const std::uint8_t> blocks, CodeRows out);
};

std::span<const BlockCoding> block_codings();

}  // namespace forerun
