#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "io/safetensors.h"
#include "checkpoint/on_demand.h"
#include "checkpoint/quantization.h"
#include "checkpoint/tensors.h"

namespace forerun {

// A weight is scale * (code - zero), with a scale and a zero for each output and group of inputs. Codes and
// zeros fill words from the low bits up, along the axis with a star:
//
//                       words               zeros               scales
//   AWQ                 [inputs, outputs*]  [groups, outputs*]  [groups, outputs]  a word has 0 2 4 6 1 3 5 7
//   GPTQ                [inputs*, outputs]  [groups, outputs*]  [groups, outputs]  before v2, zeros less 1
//   compressed-tensors  [outputs, inputs*]  [outputs*, groups]  [outputs, groups]
struct PackedLayout {
  Packing packing;
  int rows;
  int cols;
  int bits = 4;
  int group_size = 0;
  int stacked = 0;  // if not 0, the rows are those of so many matrices, and each tensor has an axis for them

  int groups() const { return ceil_div(cols, group_size); }
  int words_for(int codes) const { return ceil_div(codes, 32 / bits); }
  std::vector<std::int64_t> words_shape() const;
  std::vector<std::int64_t> zeros_shape() const;
  std::vector<std::int64_t> scales_shape() const;

 private:
  std::vector<std::int64_t> by_rows(int all_rows, int width) const;
};

struct PackedMatrix : PackedLayout {
  const Checkpoint* checkpoint = nullptr;
  const StoredTensor* words = nullptr;
  const StoredTensor* scales = nullptr;
  const StoredTensor* zeros = nullptr;  // else the middle code
  const StoredTensor* order = nullptr;  // each input's group, unless groups are runs of inputs

  // What is not stored row by row.
  struct Held {
    std::vector<std::uint32_t> words;
    std::vector<std::uint32_t> zeros;
    std::vector<float> scales;
    std::vector<std::int32_t> groups;
  };
  OnDemand<Held>::Getter held;

  Held load() const;
  FloatReader values() const;
  // Exact, or with an `order` rounded again to 8 bits. Nothing if the inputs or groups do not fill spans.
  std::optional<CodedMatrix> coded() const;
};

}  // namespace forerun
