#pragma once

#include <cstdint>

// Vector types and tile shapes, by register file.
namespace forerun::cpu {

struct Vectors128 {
  static constexpr int kLanes = 4;
  using Floats [[gnu::vector_size(16)]] = float;
  using Words [[gnu::vector_size(16)]] = std::uint32_t;
  using Ints [[gnu::vector_size(16)]] = std::int32_t;
  using Shorts [[gnu::vector_size(16)]] = std::int16_t;
  using Halves [[gnu::vector_size(8)]] = std::uint16_t;
};

// 16 registers: 12 sums, 3 weights and an input.
struct Shape256 {
  static constexpr int kLanes = 8;
  static constexpr int kPanelVectors = 3;
  static constexpr int kTileRows = 4;
  static constexpr int kTileHeads = 3;
  using Floats [[gnu::vector_size(32)]] = float;
  using Words [[gnu::vector_size(32)]] = std::uint32_t;
  using Ints [[gnu::vector_size(32)]] = std::int32_t;
  using Shorts [[gnu::vector_size(32)]] = std::int16_t;
  using Halves [[gnu::vector_size(16)]] = std::uint16_t;
};

// 32 registers: 24 sums.
struct Shape512 {
  static constexpr int kLanes = 16;
  static constexpr int kPanelVectors = 3;
  static constexpr int kTileRows = 8;
  static constexpr int kTileHeads = 8;
  using Floats [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = std::uint32_t;
  using Ints [[gnu::vector_size(64)]] = std::int32_t;
  using Shorts [[gnu::vector_size(64)]] = std::int16_t;
  using Halves [[gnu::vector_size(32)]] = std::uint16_t;
};

}  // namespace forerun::cpu
