#pragma once

#include <cstdint>
#include <vector>

#include "backend/cuda/low_bit_layout.cuh"

namespace forerun::cuda {

// Packs a format that is_low_bit() into its LowBitLayout, on the host.
class LowBitPacker {
 public:
  explicit LowBitPacker(const CodeFormat& format);

  const LowBitLayout& layout() const { return layout_; }  // without `grid`
  std::vector<std::uint32_t> grid() const { return grid_; }

  // Adds output `col` of a strip to its tiles, which start as zeros.
  void pack_row(CodeRows row, int inputs, int col, char* strip) const;

 private:
  void describe_grid();
  void describe_shifted_grid();

  std::uint32_t stored_unit(CodeRows own) const;
  std::uint32_t factor(CodeRows own) const;
  std::uint32_t add_indices(CodeRows owned, std::uint32_t* word) const;
  void pack_group(CodeRows group, int col, std::uint32_t* words) const;

  CodeFormat format_;
  LowBitLayout layout_;
  std::vector<std::uint32_t> grid_;
};

}  // namespace forerun::cuda
