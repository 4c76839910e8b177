#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "ops/codes.h"

namespace forerun {

// How one of GGUF's quantised types stores its codes.
struct BlockCoding {
  std::string_view type;
  CodeFormat format;
  // Of whole blocks.
  void (*decode)(std::span<const std::uint8_t> blocks, CodeRows out);
};

std::span<const BlockCoding> block_codings();

}  // namespace forerun
