// Dequantises a LowBitLayout, as widening.cuh does the other formats.
#pragma once

#include "backend/cuda/stored_pairs.cuh"

namespace forerun::cuda {

// The block's copy of its weight's grid. Lanes look up random rows, for which the L1 cache is too slow.
__device__ inline std::uint32_t* shared_grid() {
  __shared__ __align__(1024) std::uint32_t rows[LowBitLayout::kMaxGridRows];
  return rows;
}

// A matmul's whole block calls it, before a barrier.
template <Format F>
__device__ void load_grid(const CodeLayout& codes) {
  if constexpr (F == Format::kLowBits) {
    for (unsigned i = threadIdx.x; i < codes.low_bits.grid_rows / 4; i += blockDim.x)
      reinterpret_cast<uint4*>(shared_grid())[i] =
          __ldg(reinterpret_cast<const uint4*>(codes.low_bits.grid) + i);
  }
}

// One group of a warp's slice in shared memory. A whole warp calls widen().
class LowBitGroup {
  using Kind = LowBitLayout::Kind;

 public:
  __device__ LowBitGroup(const LowBitLayout& layout, WarpSlice slice, int group, const std::uint32_t* grid)
      : layout_(layout), grid_(grid), planes_(slice.codes + group * layout.group_bytes()) {
    const unsigned bit = lane() * layout.field_bits;
    const std::uint32_t word =
        slice.steps + group * layout.group_bytes() + layout.planes * LowBitLayout::kPlaneBytes + bit / 32 * 4;
    field_ = __funnelshift_r(load_shared_word(word), load_shared_word(word + 4), bit);
    const unsigned unit = LowBitLayout::col_of_owner(lane()) * layout.unit_bytes();
    units_ =
        load_shared_word(slice.steps + kCodeGroups * layout.group_bytes() + unit / 4 * 4) >> unit % 4 * 8;
  }

  __device__ void widen(GroupOperands& operands) const {
    auto& pairs = reinterpret_cast<std::uint32_t (&)[CodeLayout::kPairs]>(operands);
    if (layout_.kind == Kind::kTwoBits) {
      take_planes<2>(pairs);
      return scale<true>(operands);
    }
    if (layout_.kind == Kind::kThreeBits) {
      take_planes<3>(pairs);
    } else if (layout_.kind == Kind::kShifted) {
      look_up<Kind::kShifted>(pairs);
    } else {
      layout_.kind == Kind::kEights ? look_up<Kind::kEights>(pairs) : look_up<Kind::kFours>(pairs);
    }
    scale<false>(operands);
  }

 private:
  using Pairs = std::uint32_t[CodeLayout::kPairs];

  __device__ std::uint32_t plane(int index) const {
    return load_shared_word(planes_ + index * LowBitLayout::kPlaneBytes);
  }
  __device__ std::uint32_t bits(int at, int count) const { return field_ >> at & ((1U << count) - 1); }

  template <int Bits>
  __device__ void take_planes(Pairs& pairs) const {
    const CodeLayout layout = CodeLayout::of(Bits, kLeastSpan, 0);
    const StoredPairs stored(layout, {planes_});
#pragma unroll
    for (int i = 0; i < CodeLayout::kPairs; ++i) pairs[i] = stored[i];
  }

  // Transposes bytes among four neighbouring lanes. `first` and `second` are two grid rows that this lane
  // looked up, and byte i of each is for lane i of the four. The result has this lane's bytes of all four
  // lanes' rows: x for the group's first 32 inputs and y for its last 32, each with the bytes of `first`
  // below those of `second`.
  __device__ static uint2 exchanged(std::uint32_t first, std::uint32_t second) {
    const bool is_odd = lane() % 2 != 0;
    const bool is_upper = lane() % 4 >= 2;
    const std::uint32_t own = permute(first, second, is_odd ? 0x7531 : 0x6420);
    const std::uint32_t other =
        __shfl_xor_sync(kWholeWarp, permute(first, second, is_odd ? 0x6420 : 0x7531), 1);
    const std::uint32_t for_lower = is_odd ? 0x2604 : 0x6240;
    const std::uint32_t kept = permute(own, other, for_lower + (is_upper ? 0x1111 : 0));
    const std::uint32_t got =
        __shfl_xor_sync(kWholeWarp, permute(own, other, for_lower + (is_upper ? 0 : 0x1111)), 2);
    return is_upper ? uint2{got, kept} : uint2{kept, got};
  }

  template <Kind K>
  __device__ void look_up(Pairs& pairs) const {
    const std::uint32_t lows[] = {plane(0), K == Kind::kFours ? plane(1) : 0};
    const std::uint32_t signs = K == Kind::kShifted ? 0 : plane(K == Kind::kFours ? 2 : 1);
    const auto row = [&](int i) {
      return grid_[permute(lows[i / 4], bits(i * layout_.high_bits, layout_.high_bits), 0x5540 + i % 4)];
    };
    const auto places_of = [&](int i) {
      if (K == Kind::kFours) return row(2 * i) + (row(2 * i + 1) << 16);
      return row(i) +
             (K == Kind::kShifted ? bits(layout_.choice_at + i * layout_.choice_stride, 1) * 0x44444444U : 0);
    };
    const uint2 places[] = {exchanged(places_of(0), places_of(1)), exchanged(places_of(2), places_of(3))};
#pragma unroll
    for (int eight = 0; eight < 8; ++eight) {
      const std::uint32_t both = eight < 4 ? places[eight % 4 / 2].x : places[eight % 4 / 2].y;
      const std::uint32_t codes = permute(layout_.codes[0], layout_.codes[1], both >> eight % 2 * 16);
      const std::uint32_t high_bytes = signs << eight & 0x80808080U;
      pairs[2 * eight] = permute(codes, high_bytes, 0x5140);
      pairs[2 * eight + 1] = permute(codes, high_bytes, 0x7362);
    }
  }

  // Each lane computes the steps and lows of the inputs that it owns, and its neighbours fetch them.
  template <bool HasLows>
  __device__ void scale(GroupOperands& operands) const {
    const auto factor = [&](int i, int skipped) {
      return static_cast<float>(bits(layout_.factor_at[i] + skipped, HasLows ? 4 : layout_.factor_bits));
    };
    const float unit = first_half_of(units_) * layout_.unit_gain;
    const float low_unit = first_half_of(units_ >> 16) * -kLowGain;
    const auto step = [&](int i) {
      return fmaf(factor(i, 0), layout_.factor_gain, layout_.factor_offset) * unit;
    };
    const bool is_signed = layout_.kind == Kind::kEights || layout_.kind == Kind::kFours;
    const std::uint32_t own_steps = pack_pair(step(0), step(1));
    const std::uint32_t own_lows = pack_pair(factor(0, 4) * low_unit, factor(1, 4) * low_unit);
#pragma unroll
    for (int owner = 0; owner < 4; ++owner) {
      const std::uint32_t steps = __shfl_sync(kWholeWarp, own_steps, owner, 4);
      const std::uint32_t lows = is_signed ? 0x80008000U
                                 : HasLows ? __shfl_sync(kWholeWarp, own_lows, owner, 4)
                                           : multiply_pairs(steps, layout_.minus_zeros);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        std::uint32_t& pair = operands[owner / 2 * 2 + i / 2][i % 2 * 2 + owner % 2];
        pair = fma_pairs(pair, half_twice(steps, i / 2), half_twice(lows, i / 2));
      }
    }
  }

  const LowBitLayout& layout_;
  const std::uint32_t* grid_;
  std::uint32_t planes_;
  std::uint32_t field_;
  std::uint32_t units_;
};

}  // namespace forerun::cuda
