// What all matmul kernels share. The weights are the tensor cores' tall operand and the rows their narrow
// one, so 8 rows waste nothing.
#pragma once

#include <type_traits>

#include "backend/cuda/row_tiles.cuh"
#include "backend/cuda/stream.cuh"
#include "backend/cuda/widening.cuh"

namespace forerun::cuda {

constexpr int kConsumers = kTileWarps * kWarp;

enum class Epilogue { kStore, kAdd, kGate };

// In bytes if the weight keeps bytes, else in bf16.
struct Inputs {
  void* data;
  int rows;
  int cols;
  int stride;
};

struct Product {
  Inputs in;
  TileView weights;
  int strips;  // of a group
  const float* bias;
  const float* weight_scales;
  const float* row_scales;
  Matrix out;
  Epilogue epilogue;
  RowTiles tiles;
  Gate gate;

  // Uneven groups get tiles of twice their mean.
  int usual_rows() const {
    return (tiles.groups.starts.data != nullptr ? 2 : 1) * tiles.all_rows / tiles.group_count;
  }
};

void multiply_on_hopper(Stream& stream, const Product& product);
void multiply_on_ampere(Stream& stream, const Product& product);

// Calls launch.operator()<Format>().
template <class Launch>
void with_format(const TileView& weights, Launch launch) {
  switch (weights.codes.has_floats ? Precision::kFloat4 : weights.precision) {
    case Precision::kBf16:
      return launch.template operator()<Precision::kBf16>();
    case Precision::kInt8:
      return launch.template operator()<Precision::kInt8>();
    case Precision::kInt4:
      return launch.template operator()<Precision::kInt4>();
    case Precision::kW8A8:
      return launch.template operator()<Precision::kW8A8>();
    case Precision::kFp8:
      return launch.template operator()<Precision::kFp8>();
    case Precision::kCodes:
      return launch.template operator()<Precision::kCodes>();
    case Precision::kFloat4:
      return launch.template operator()<Precision::kFloat4>();
  }
}

// What is fixed when a kernel is compiled. A tile's inputs come in boxes with a swizzled line for each row.
template <Precision Format, int Rows, int Warps = kTileWarps>
struct Shape {
  static constexpr Precision kFormat = Format;
  static constexpr int kRows = Rows;
  static constexpr bool kHasScales = keeps_bytes(Format);
  static constexpr bool kHasCodes = is_widened(Format);
  static constexpr int kWarps = Warps;  // that multiply; fewer take only their part of a tile
  static constexpr int kInputSize = kHasScales ? 1 : 2;
  static constexpr int kBoxes = kHasCodes ? kCodeGroups : 1;
  static constexpr int kBoxBytes = Rows * kLineBytes;
  static constexpr int kInputBytes = kBoxes * kBoxBytes;

  HOST_DEVICE static constexpr int slice_bytes(const CodeLayout& codes) {
    return tile_bytes_of(Format, codes) / kTileWarps;
  }
  HOST_DEVICE static constexpr int tile_bytes(const CodeLayout& codes) { return Warps * slice_bytes(codes); }

  using Sum = std::conditional_t<Format == Precision::kW8A8, int, float>;
  using Sums = Sum[Rows / 2];
};

// What one consumer thread has of 8 rows: two neighbouring outputs of two neighbouring rows, the first output
// first.
template <class Sum>
struct __align__(16) Quad {
  Sum at[4];

  template <int Size>
  __device__ static Quad of(const Sum (&sums)[Size], int eight) {
    return {sums[4 * eight], sums[4 * eight + 1], sums[4 * eight + 2], sums[4 * eight + 3]};
  }
};

// Turns the quads of one consumer thread into outputs. The padding keeps its zeros, even for a row that is
// not finite.
template <class S>
class Writer {
 public:
  // `row_scales` start at the tile's first row.
  __device__ Writer(const Product& product, RowSpan rows, int strip, int consumer, const float* row_scales)
      : epilogue_(product.epilogue), gate_(product.gate), row_scales_(row_scales + consumer % 4 * 2) {
    const Matrix out = product.out;
    const int pair = strip * (kTileCols / 2) + consumer / 4;
    const int row = rows.first + consumer % 4 * 2;
    const bool gates = epilogue_ == Epilogue::kGate;
    rows_left_ = (gates ? pair : 2 * pair) < out.cols ? rows.end - row : 0;
    has_second_ = 2 * pair + 1 < out.cols;
    row_bytes_ = out.stride * (gates ? sizeof(Bf16) : sizeof(float));
    first_ = static_cast<char*>(out.data) + std::int64_t{row} * row_bytes_ +
             pair * (gates ? sizeof(Bf16) : sizeof(float2));
    if (rows_left_ <= 0) return;
    const int index = rows.group * product.strips * (kTileCols / 2) + pair;
    if (product.bias != nullptr) bias_ = __ldg(reinterpret_cast<const float2*>(product.bias) + index);
    if constexpr (S::kFormat == Precision::kW8A8)
      scales_ = __ldg(reinterpret_cast<const float2*>(product.weight_scales) + index);
  }

  __device__ void write(int eight, Quad<typename S::Sum> quad) const {
    epilogue_ == Epilogue::kGate ? write_as<true>(eight, quad) : write_as<false>(eight, quad);
  }

  __device__ void write_all(const typename S::Sums& sums) const {
    epilogue_ == Epilogue::kGate ? write_all_as<true>(sums) : write_all_as<false>(sums);
  }

 private:
  template <bool Gates>
  __device__ void write_all_as(const typename S::Sums& sums) const {
#pragma unroll
    for (int eight = 0; eight < S::kRows / 8; ++eight)
      write_as<Gates>(eight, Quad<typename S::Sum>::of(sums, eight));
  }

  template <bool Gates>
  __device__ void write_as(int eight, Quad<typename S::Sum> quad) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = eight * 8 + i;
      const bool exists = row < rows_left_;
      float2 pair{static_cast<float>(quad.at[i]), static_cast<float>(quad.at[2 + i])};
      if constexpr (S::kHasScales) {
        const float scale = exists ? row_scales_[row] : 0;
        pair = {pair.x * scale * scales_.x, pair.y * scale * scales_.y};
      }
      if constexpr (S::kFormat == Precision::kFloat4)
        pair = {pair.x * CodeLayout::kFloatSumGain, pair.y * CodeLayout::kFloatSumGain};
      pair = {pair.x + bias_.x, pair.y + bias_.y};
      char* to = first_ + std::int64_t{row} * row_bytes_;
      if constexpr (Gates) {
        const float gate = pair.x > gate_.limit ? gate_.limit : pair.x;
        const float gated =
            (fabsf(pair.y) > gate_.limit ? copysignf(gate_.limit, pair.y) : pair.y) + gate_.offset;
        const float logit = gate * fmaf(gate_.cubic * gate, gate, gate_.linear);
        const std::uint32_t value = pack_pair(__fdividef(gate, 1 + __expf(-logit)) * gated, 0);
        if (exists) *reinterpret_cast<std::uint16_t*>(to) = static_cast<std::uint16_t>(value);
      } else if (exists) {
        put(reinterpret_cast<float2*>(to), {pair.x, has_second_ ? pair.y : 0});
      }
    }
  }

  // An output has this one addend, so there is no order to vary. The atomic only saves a trip to memory.
  __device__ void put(float2* to, float2 pair) const {
    if (epilogue_ == Epilogue::kStore) {
      *to = pair;
    } else if constexpr (kIsHopper) {
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(pair.x), "f"(pair.y));
    } else {
      atomicAdd(&to->x, pair.x);
      atomicAdd(&to->y, pair.y);
    }
  }

  Epilogue epilogue_;
  Gate gate_;
  const float* row_scales_;
  char* first_;
  int row_bytes_;
  int rows_left_;
  bool has_second_;
  float2 bias_{};
  float2 scales_{1, 1};
};

}  // namespace forerun::cuda
