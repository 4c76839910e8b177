// What all matmul kernels share. The weights are the tensor cores' A operand (M) and the rows their B operand
// (N), so 8 rows waste nothing.
#pragma once

#include <climits>
#include <type_traits>

#include "backend/cuda/hopper/tensor_map.cuh"
#include "backend/cuda/row_tiles.cuh"
#include "backend/cuda/shrink.cuh"
#include "backend/cuda/stream.cuh"
#include "backend/cuda/widening.cuh"
#include "ops/layer/dense.h"
#include "ops/layer/moe.h"

namespace forerun::cuda {

constexpr int kConsumers = kTileWarps * kWarp;

enum class Epilogue { kStore, kAdd, kGate };

// What an epilogue reads, from its tile's first row or output on.
struct TileFactors {
  const float* row_scales;
  const float* weight_scales;
  const float* bias;
};

// The part of a MoeRouteOp that a matmul of few rows can run itself.
struct OwnRouting {
  RouterTopKOp router;
  int* starts;
  std::uint32_t* touched;

  HOST_DEVICE int choices() const { return router.rows.size * router.choices.width; }  // of all rows
};
constexpr int kMaxRoutedRows = 4;  // with more, the blocks that repeat the routing cost more than its kernel
constexpr int kMaxRoutedExperts = 256;

// The arguments of a matmul kernel.
struct Product {
  RawMatrix in;  // bytes for W8A8 and FP8, else bf16
  TileView weights;
  int strips;  // of a group
  const float* bias;
  const float* weight_scales;
  const float* row_scales;
  Matrix out;
  Epilogue epilogue;
  RowTiles tiles;
  Gate gate;
  Shrink shrink;       // its rank is 0 without a LoRA
  Bf16* polled;        // ShrunkInputs::polled
  void* bf16_scratch;  // scratch for the whole weight in bf16, or null
  RmsNormOp norm;      // computes `in`, unless it is empty
  bool has_many_rows;  // as in WeightSource

  HOST_DEVICE bool has_norm() const { return norm.in.data != nullptr; }

  __device__ TileFactors factors(int group, int strip, const float* tile_row_scales) const {
    const int first = (group * strips + strip) * kTileCols;
    return {tile_row_scales, weight_scales + first, bias + first};
  }

  // The rows per group to choose tiles for. Uneven groups count as twice their mean.
  int usual_rows() const {
    return (tiles.groups.starts.data != nullptr ? 2 : 1) * tiles.all_rows / tiles.group_count;
  }
};

// Computes a LoRA's A x, if there is one, in a kernel of its own.
void shrink_first(Stream& stream, const Product& product);

// A matmul of more rows gains nothing from computing its own norm.
constexpr int kMaxNormedRows = 16;
// Runs the norm, if there is one, in a kernel of its own, and removes it from `product`.
void norm_first(Stream& stream, Product& product);

void multiply_on_hopper(Stream& stream, const Product& product);
void route_and_multiply(Stream& stream, const Product& product, const OwnRouting& routing);  // on Hopper
void multiply_on_ampere(Stream& stream, const Product& product);

// Calls launch.operator()<F>().
void with_format(const TileView& weights, auto launch) {
  switch (weights.format) {
    case Format::kBf16:
      return launch.template operator()<Format::kBf16>();
    case Format::kInt8:
      return launch.template operator()<Format::kInt8>();
    case Format::kInt4:
      return launch.template operator()<Format::kInt4>();
    case Format::kW8A8:
      return launch.template operator()<Format::kW8A8>();
    case Format::kFp8:
      return launch.template operator()<Format::kFp8>();
    case Format::kCodes:
      return launch.template operator()<Format::kCodes>();
    case Format::kFloat4:
      return launch.template operator()<Format::kFloat4>();
    case Format::kFp8ByOutput:
      return launch.template operator()<Format::kFp8ByOutput>();
    case Format::kTwelveBits:
      return launch.template operator()<Format::kTwelveBits>();
    case Format::kLowBits:
      return launch.template operator()<Format::kLowBits>();
  }
}

// Whether a kernel's epilogue can expand a LoRA, and whether it may have to wait for A x.
enum class Lora { kNone, kReady, kPolled };

// A matmul kernel's compile-time parameters. A tile's inputs come in TMA boxes, a swizzled line per row.
template <Format F, int Rows, int Warps = kTileWarps, Lora Adapter = Lora::kNone, bool Routes = false>
struct Shape {
  static constexpr bool kRoutes = Routes;  // see OwnRoute
  static constexpr Lora kLora = Adapter;
  static constexpr Format kFormat = F;
  static constexpr int kRows = Rows;
  static constexpr bool kHasScales = F == Format::kW8A8 || is_fp8(F);
  static constexpr bool kScalesOutputs = kHasScales && F != Format::kFp8;  // in the epilogue
  static constexpr bool kHasCodes = has_codes(F);
  // Whether each thread turns its weights into bf16 operands in registers.
  static constexpr bool kIsWidened = kHasCodes || F == Format::kTwelveBits;
  // Consumer warps; fewer than kTileWarps take only their part of a tile.
  static constexpr int kWarps = Warps;
  static constexpr int kInputSize = kHasScales ? 1 : 2;
  static constexpr int kBoxes = kHasCodes ? kCodeGroups : 1;
  static constexpr int kBoxBytes = Rows * kLineBytes;
  static constexpr int kInputBytes = kBoxes * kBoxBytes;
  static constexpr int kGridBytes =
      F == Format::kLowBits ? 4 * LowBitLayout::kMaxGridRows : 0;  // shared_grid()

  HOST_DEVICE static constexpr int slice_bytes(const CodeLayout& codes) {
    return tile_bytes_of(F, codes) / kTileWarps;
  }
  HOST_DEVICE static constexpr int tile_bytes(const CodeLayout& codes) { return Warps * slice_bytes(codes); }

  using Sum = std::conditional_t<F == Format::kW8A8, int, float>;
  using Sums = Sum[Rows / 2];
};

// One consumer thread's accumulators for 8 rows: two neighbouring outputs of two neighbouring rows, the first
// output first.
template <class Sum>
struct __align__(16) Quad {
  Sum at[4];

  template <int Size>
  __device__ static Quad of(const Sum (&sums)[Size], int eight) {
    return {sums[4 * eight], sums[4 * eight + 1], sums[4 * eight + 2], sums[4 * eight + 3]};
  }
};

// A LoRA's expand in the epilogue: one consumer thread's part of values = gains * (values + B (A x)). The
// values lie as `mma` keeps them, with the LoRA's B as its A operand. It does nothing if the rank is 0.
template <class S>
struct Expand {
  const Product* product;
  RowSpan rows;
  int pair;  // this thread's pair of outputs

  // The operands for a few steps of 16 ranks, as many as the registers allow.
  template <int Eights>
  struct Operands {
    static constexpr int kSteps = Eights <= 2 ? 3 : Eights <= 4 ? 2 : 1;
    uint2 b[kSteps][2];
    uint2 shrunk[kSteps][Eights];
  };

  __device__ const LoraView& lora() const { return product->shrink.lora; }
  __device__ int steps() const { return S::kLora == Lora::kNone ? 0 : lora().rank / 16; }

  // The row of B for this thread's first or second output. Past the last column, any row will do.
  __device__ std::int64_t output(int which) const {
    const int cols = lora().cols;
    return product->epilogue == Epilogue::kGate
               ? (2 * std::int64_t{rows.group} + which) * cols + min(pair, cols - 1)
               : std::int64_t{rows.group} * cols + min(2 * pair + which, cols - 1);
  }

  __device__ void prefetch() const {
    for (int step = static_cast<int>(threadIdx.x / 2 % 2); step < steps(); step += 2)
      prefetch_line(lora().b + output(static_cast<int>(threadIdx.x % 2)) * lora().rank + 16 * step);
  }

  // Brings B and a finished A x into the L1 cache, while the weight is multiplied.
  __device__ void load_ahead() const {
    const int row = min(rows.first + static_cast<int>(threadIdx.x), rows.end - 1);
    const Bf16* b = lora().b + output(static_cast<int>(threadIdx.x % 2)) * lora().rank;
#pragma unroll 1
    for (int step = 0; step < steps(); ++step) {
      for (const Bf16* from : {b, static_cast<const Bf16*>(product->shrink.out) + row * lora().rank})
        prefetch_to_l1(from + 16 * step);
    }
  }

  template <int Eights>
  __device__ Operands<Eights> fetch(int first_eight, int first_step) const {
    Operands<Eights> operands{};
    if (steps() == 0) return operands;
    const auto rank_at = [&](int step) { return min(first_step + step, steps() - 1) * 16 + lane() % 4 * 4; };
#pragma unroll
    for (int i = 0; i < 2 * operands.kSteps; ++i)
      operands.b[i / 2][i % 2] =
          __ldg(reinterpret_cast<const uint2*>(lora().b + output(i % 2) * lora().rank + rank_at(i / 2)));
    for (bool waits = true; waits;) {
      waits = false;
#pragma unroll
      for (int i = 0; i < operands.kSteps * Eights; ++i) {
        const int row = min(rows.first + (first_eight + i % Eights) * 8 + lane() / 4, rows.end - 1);
        const Bf16* from = product->shrink.out + row * lora().rank + rank_at(i / Eights);
        uint2& own = operands.shrunk[i / Eights][i % Eights];
        if constexpr (S::kLora == Lora::kPolled) {
          asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];"
                       : "=r"(own.x), "=r"(own.y)
                       : "l"(from)
                       : "memory");
        } else {
          own = *reinterpret_cast<const uint2*>(from);
        }
      }
      if constexpr (S::kLora == Lora::kPolled) {
#pragma unroll
        for (int i = 0; i < operands.kSteps * Eights; ++i) {
          const uint2 own = operands.shrunk[i / Eights][i % Eights];
          waits |= own.x == kNotYet || own.y == kNotYet;
        }
        waits = __any_sync(kWholeWarp, waits);
      }
    }
    return operands;
  }

  // `operands` are those of the first step.
  template <int Eights>
  __device__ void apply(int first_eight, Operands<Eights> operands, float (&values)[Eights][4]) const {
#pragma unroll 1
    for (int first = 0; first < steps(); first += operands.kSteps) {
      if (first > 0) operands = fetch<Eights>(first_eight, first);
#pragma unroll
      for (int i = 0; i < operands.kSteps * Eights; ++i) {
        const auto& [even, odd] = operands.b[i / Eights];
        const uint2 own = operands.shrunk[i / Eights][i % Eights];
        if (first + i / Eights < steps())
          mma(values[i % Eights], {even.x, odd.x, even.y, odd.y}, own.x, own.y);
      }
    }
    if (lora().gains == nullptr) return;
    const float gains[2] = {__ldg(lora().gains + output(0)), __ldg(lora().gains + output(1))};
#pragma unroll
    for (int i = 0; i < 4 * Eights; ++i) values[i / 4][i % 4] *= gains[i % 4 / 2];
  }
};

__device__ inline float gated(Gate function, float gate, float value) {
  gate = at_most(gate, function.limit);
  value = function.offset - at_most(-at_most(value, function.limit), function.limit);
  return gate * sigmoid_fast(gate * fmaf(function.cubic * gate, gate, function.linear)) * value;
}

// The epilogue of one consumer thread: scales, LoRA, bias, and the gate or the residual add. The padding
// keeps its zeros, even for a row that is not finite.
template <class S>
class Writer {
 public:
  __device__ Writer(const Product& product, RowSpan rows, int strip, int consumer, TileFactors factors)
      : expand_{&product, rows, strip * (kTileCols / 2) + consumer / 4},
        epilogue_(product.epilogue),
        gate_(product.gate),
        row_scales_(factors.row_scales + consumer % 4 * 2) {
    const Matrix out = product.out;
    const int pair = strip * (kTileCols / 2) + consumer / 4;
    const int row = rows.first + consumer % 4 * 2;
    const bool gates = epilogue_ == Epilogue::kGate;
    rows_left_ = (gates ? pair : 2 * pair) < out.cols ? rows.end - row : 0;
    has_second_ = 2 * pair + 1 < out.cols;
    row_bytes_ = out.stride * (gates ? sizeof(Bf16) : sizeof(float));
    first_ = static_cast<char*>(out.data) + std::int64_t{row} * row_bytes_ +
             pair * (gates ? sizeof(Bf16) : sizeof(float2));
    if constexpr (S::kLora != Lora::kNone) expand_.prefetch();
    if (rows_left_ <= 0) return;
    if (product.bias != nullptr) bias_ = reinterpret_cast<const float2*>(factors.bias)[consumer / 4];
    if constexpr (S::kScalesOutputs)
      scales_ = reinterpret_cast<const float2*>(factors.weight_scales)[consumer / 4];
  }

  // For a tile of 8 unsorted rows: writes only those that have a bit in `takers`, from row `first` on.
  __device__ void keep_rows(unsigned takers, int first) {
    const unsigned row = threadIdx.x % 4 * 2;
    const unsigned own = rows_left_ > 0 ? takers >> row & 3 : 0;
    const int place = first + __popc(takers & ((1U << row) - 1)) - (own == 2 ? 1 : 0);
    first_ += std::int64_t{place - static_cast<int>(row)} * row_bytes_;
    rows_left_ = own == 2 ? kOnlySecondRow : __popc(own);
  }

  // A whole warp must call any of the three. write() gets its quad from `make_quad()`, which may wait.
  __device__ void write(int eight, auto make_quad) const {
    const auto operands = expand_.template fetch<1>(eight, 0);
    finish(eight, make_quad().at, operands);
  }

  __device__ void write_all(const typename S::Sums& sums) const { write_some(0, sums); }

  // Writes the rows that `sums` has, from 8 * first_eight on.
  template <int Size>
  __device__ void write_some(int first_eight, const typename S::Sum (&sums)[Size]) const {
    finish(first_eight, sums, expand_.template fetch<Size / 4>(first_eight, 0));
  }

 private:
  static constexpr int kOnlySecondRow = INT_MIN;

  // `sums` has a quad for each 8 rows from `first_eight` on.
  template <int Size, class Operands>
  __device__ void finish(int first_eight, const typename S::Sum (&sums)[Size],
                         const Operands& operands) const {
    float values[Size / 4][4];
#pragma unroll
    for (int i = 0; i < Size / 2; ++i) {
      const int row = (first_eight + i / 2) * 8 + i % 2;
      const float row_scale = S::kHasScales && row < rows_left_ ? row_scales_[row] : 0;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        float value = static_cast<float>(sums[i / 2 * 4 + 2 * which + i % 2]);
        if constexpr (S::kHasScales) value = value * row_scale * (which == 0 ? scales_.x : scales_.y);
        if constexpr (S::kHasCodes) value *= kSumGain;
        values[i / 2][2 * which + i % 2] = value;
      }
    }
    if constexpr (S::kLora != Lora::kNone) expand_.apply(first_eight, operands, values);
    epilogue_ == Epilogue::kGate ? write_quads<true>(first_eight, values)
                                 : write_quads<false>(first_eight, values);
  }

  template <bool Gates, int Eights>
  __device__ void write_quads(int first_eight, const float (&values)[Eights][4]) const {
#pragma unroll
    for (int i = 0; i < 2 * Eights; ++i) {
      const int row = (first_eight + i / 2) * 8 + i % 2;
      const bool exists = row < rows_left_ || (S::kRoutes && i == 1 && rows_left_ == kOnlySecondRow);
      if (i > 0 && i % 16 == 0 && !exists) return;
      float2 pair{values[i / 2][i % 2], values[i / 2][2 + i % 2]};
      pair = {pair.x + bias_.x, pair.y + bias_.y};
      char* to = first_ + std::int64_t{row} * row_bytes_;
      if constexpr (Gates) {
        const std::uint32_t value = pack_pair(gated(gate_, pair.x, pair.y), 0);
        if (exists) *reinterpret_cast<std::uint16_t*>(to) = static_cast<std::uint16_t>(value);
      } else {
        put(reinterpret_cast<float2*>(to), {pair.x, has_second_ ? pair.y : 0}, exists);
      }
    }
  }

  // An output has this one addend, so there is no order to vary. The atomic only saves a trip to memory.
  __device__ void put(float2* to, float2 pair, bool exists) const {
    const bool adds = exists && epilogue_ == Epilogue::kAdd;
    if (exists && epilogue_ == Epilogue::kStore) *to = pair;
    if constexpr (kIsHopper) {
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p red.global.add.v2.f32 [%0], {%1, %2}; }" ::"l"(to),
          "f"(pair.x), "f"(pair.y), "r"(adds ? 1 : 0));
    } else if (adds) {
      atomicAdd(&to->x, pair.x);
      atomicAdd(&to->y, pair.y);
    }
  }

  Expand<S> expand_;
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
