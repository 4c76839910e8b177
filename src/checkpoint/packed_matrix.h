#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/on_demand.h"
#include "checkpoint/quantization.h"
#include "checkpoint/tensors.h"
#include "io/safetensors.h"

namespace forerun {

// A weight is scale * (code - zero), with a scale and a zero for each output and group of inputs. Codes and
// zero points are packed into 32-bit words from the low bits up, along the starred axis:
//
//                       words               zeros               scales
//   AWQ                 [inputs, outputs*]  [groups, outputs*]  [groups, outputs]  order 0 2 4 6 1 3 5 7
//   GPTQ                [inputs*, outputs]  [groups, outputs*]  [groups, outputs]  v1 stores zero - 1
//   compressed-tensors  [outputs, inputs*]  [outputs*, groups]  [outputs, groups]
struct PackedLayout {
  Packing packing;
  int rows;
  int cols;
  int bits = 4;
  int group_size = 0;
  int stacked = 0;  // as in MatrixShape; `rows` counts the rows of all stacked matrices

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
  const StoredTensor* zeros = nullptr;  // null if symmetric: the zero point is the middle code
  const StoredTensor* order = nullptr;  // g_idx: each input's group; null if groups are consecutive

  // The tensors that cannot be read row by row, and so are loaded whole.
  struct Loaded {
    std::vector<std::uint32_t> words;
    std::vector<std::uint32_t> zeros;
    std::vector<float> scales;
    std::vector<std::int32_t> groups;
  };
  OnDemand<Loaded>::Getter loaded;

  Loaded load() const;
  RowReader values() const;
  // The stored codes or, with an `order`, the weights requantised to 8 bits. Nothing if the number of inputs
  // or the group size is no multiple of kLeastSpan.
  std::optional<CodedMatrix> coded() const;
};

}  // namespace forerun
