// The kernels that turn a checkpoint's rows into tiles. Their grid is (tile, strip).
#include "backend/cuda/pack_tiles.cuh"

#include "backend/code_grid.h"

namespace forerun::cuda {
namespace {

constexpr int kPackThreads = kTileCols * kCodeGroups;

__global__ void __launch_bounds__(kPackThreads) pack_lines_kernel(PackArgs args) {
  wait_for_earlier_kernels();
  const Stored stored = args.stored.strip(static_cast<int>(blockIdx.y));
  const int thread = static_cast<int>(threadIdx.x);
  for (int piece = thread; piece < kOperandBytes / 16; piece += kPackThreads) {
    const int first = static_cast<int>(blockIdx.x) * kLineBytes + piece % 8 * 16;
    const auto* from = reinterpret_cast<const std::uint8_t*>(stored.row(piece / 8)) + first;
    std::uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i)
      words[i / 4] |= first + i < stored.row_bytes ? std::uint32_t{from[i]} << i % 4 * 8 : 0;
    *reinterpret_cast<uint4*>(args.tile() + args.tiles.offset(piece / 8, piece % 8 * 16)) = {
        words[0], words[1], words[2], words[3]};
  }
  if (thread >= kTileCols) return;
  if (args.tiles.precision == Precision::kFp8)
    reinterpret_cast<float*>(args.tile() + kOperandBytes)[thread] = stored.scales(thread)[blockIdx.x];
  if (args.scales != nullptr && blockIdx.x == 0)
    args.scales[args.strip() * kTileCols + thread] = *stored.scales(thread);
}

struct Scalars {
  struct Four {
    float at[4];

    __device__ float operator[](int i) const { return at[i]; }
    __device__ Four operator+(Four b) const {
      return {at[0] + b[0], at[1] + b[1], at[2] + b[2], at[3] + b[3]};
    }
    __device__ Four operator*(Four b) const {
      return {at[0] * b[0], at[1] * b[1], at[2] * b[2], at[3] * b[3]};
    }
    __device__ Four operator+(float b) const { return *this + Four{b, b, b, b}; }
    __device__ Four operator-(float b) const { return *this + -b; }
    __device__ Four operator*(float b) const { return *this * Four{b, b, b, b}; }
  };

  __device__ static Four least(Four a, Four b) {
    return {lesser(a[0], b[0]), lesser(a[1], b[1]), lesser(a[2], b[2]), lesser(a[3], b[3])};
  }
  __device__ static Four most(Four a, Four b) {
    return {fmaxf(a[0], b[0]), fmaxf(a[1], b[1]), fmaxf(a[2], b[2]), fmaxf(a[3], b[3])};
  }
};

// Packs one quantisation group of one output into a tile's `words`, which neighbouring outputs share.
struct GroupPacker {
  const TileView& tiles;
  Stored stored;
  int col;
  int group;
  int first;  // the group's first input
  std::uint32_t* words;

  __device__ void round() const {
    const auto* row = reinterpret_cast<const Bf16*>(stored.row(col));
    CodeGrid<Scalars>::Values values;
#pragma unroll
    for (int i = 0; i < kGroupInputs; ++i)
      values[i / 4].at[i % 4] = first + i < stored.inputs ? to_float(row[first + i]) : 0;
    const CodeGrid<Scalars> grid(values, bits_in(tiles.precision));
#pragma unroll
    for (int i = 0; i < kGroupInputs; i += 2) {
      const Scalars::Four codes = grid.codes_of(values[i / 4]);
      put(i, bits_of(codes[i % 4]), bits_of(codes[i % 4 + 1]));
    }
    put_grid(grid.step().bits | std::uint32_t{grid.low().bits} << 16);
  }

  __device__ void copy_int4() const {
    for (int i = 0; i < kGroupInputs; i += 2) put(i, code(i), code(i + 1));
    put_grid(grid(0));
  }

  __device__ void copy_codes() const {
    const CodeLayout& layout = tiles.codes;
    std::uint32_t* own = words + tiles.codes_at(col, group) / 4;
    for (int i = 0; i < min(kGroupInputs, stored.inputs - first); ++i) {
      const std::uint32_t place = layout.place_of(code(i));
      layout.for_each_field(col, i, [&](int word, int shift, std::uint32_t mask, int below) {
        atomicOr(own + word, (place >> below & mask) << shift);
      });
      if (i * layout.spans % kGroupInputs != 0) continue;
      const int span = i * layout.spans / kGroupInputs;
      auto* halves = reinterpret_cast<std::uint16_t*>(own);
      const std::uint32_t gained = with_gains(grid(i), layout.gain_of_step(col));
      halves[layout.step_at(col, span) / 2] = gained;
      if (layout.zero < 0) halves[layout.step_at(col, layout.spans + span) / 2] = gained >> 16;
    }
  }

 private:
  __device__ std::uint32_t code(int i) const { return static_cast<std::uint8_t>(stored.row(col)[first + i]); }
  __device__ std::uint32_t grid(int i) const { return bits_of(stored.scales(col)[(first + i) / kLeastSpan]); }

  __device__ static std::uint32_t with_gains(std::uint32_t grid, float of_step) {
    return pack_pair(first_of(grid) * of_step, second_of(grid) * kLowGain);
  }
  __device__ void put_grid(std::uint32_t grid) const {
    words[tiles.grid_at(col, group) / 4] = with_gains(grid, step_gain(tiles.format == Format::kInt4, col));
  }

  __device__ void put(int i, std::uint32_t code, std::uint32_t next) const {
    const int bit = tiles.code_bit(col, i);
    atomicOr(&words[tiles.codes_at(col, group) / 4 + bit / 32], ((code & 255) | (next & 255) << 16)
                                                                    << bit % 32);
  }
};

__global__ void __launch_bounds__(kPackThreads) pack_codes_kernel(const __grid_constant__ PackArgs args) {
  __shared__ std::uint32_t words[tile_bytes_of(Format::kCodes) / 4];
  wait_for_earlier_kernels();
  const int thread = static_cast<int>(threadIdx.x);
  const int count = args.tiles.tile_bytes() / 4;
  for (int i = thread; i < count; i += kPackThreads) words[i] = 0;
  __syncthreads();

  const int group = thread % kCodeGroups;
  const GroupPacker own{args.tiles,
                        args.stored.strip(static_cast<int>(blockIdx.y)),
                        thread / kCodeGroups,
                        group,
                        (static_cast<int>(blockIdx.x) * kCodeGroups + group) * kGroupInputs,
                        words};
  if (own.stored.row_scales == 0) {
    own.round();
  } else if (own.first < own.stored.inputs) {
    args.tiles.precision == Precision::kCodes ? own.copy_codes() : own.copy_int4();
  }
  __syncthreads();
  for (int i = thread; i < count; i += kPackThreads)
    reinterpret_cast<std::uint32_t*>(args.tile())[i] = words[i];
}

// One lane's weights of a TwelveBitSlice.
class TwelveBitPacker {
 public:
  __device__ TwelveBitPacker(Stored stored, int tile) {
    constexpr std::uint32_t kSizes = 0x7f7f7f7fU;
    std::uint32_t padding[kWords] = {};
    std::uint32_t tops = 0;
#pragma unroll
    for (int i = 0; i < 4 * kWords; ++i) {
      const int input = tile * kGroupInputs + i / 4 * 8 + lane() % 4 * 2 + i % 2;
      const auto* row =
          reinterpret_cast<const Bf16*>(stored.row(static_cast<int>(threadIdx.x / 4) * 2 + i % 4 / 2));
      const std::uint32_t bits = input < stored.inputs ? row[input].bits : 0;
      lows_[i / 4] |= (bits & 0xff) << i % 4 * 8;
      highs_[i / 4] |= bits >> 8 << i % 4 * 8;
      if (input >= stored.inputs) padding[i / 4] |= 0xffU << i % 4 * 8;
    }
#pragma unroll
    for (const std::uint32_t highs : highs_) tops = __vmaxu4(tops, highs & kSizes);
    tops = __vmaxu4(tops, __byte_perm(tops, 0, 0x2301));
    tops = __vmaxu4(tops, __shfl_xor_sync(kWholeWarp, tops, 1));
    tops = __vmaxu4(tops, __shfl_xor_sync(kWholeWarp, tops, 2));
    bases_ = __vsubus4(tops, TwelveBitSlice::kCodes & kSizes);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      // Padding is never an exception, since its input is zero.
      below_base_[i] = __vsubus4(bases_, highs_[i] & kSizes) & ~padding[i];
      codes_[i] = __vsubus4(highs_[i] & kSizes, bases_) | (highs_[i] & ~kSizes);
    }
  }

  __device__ void write(TwelveBitSlice& slice, SpillArea spills) const {
    slice.lows[0][lane()] = four_of(lows_);
    slice.lows[1][lane()] = four_of(lows_ + 4);
    std::uint32_t header = __byte_perm(bases_, 0, 0x4420);
    uint4 nibbles{nibbles_of(0), nibbles_of(2), nibbles_of(4), nibbles_of(6)};
    if (!add_exceptions(header)) {
      header = TwelveBitSlice::kSpilled;
      nibbles = spill(spills);
    }
    slice.nibbles[lane()] = nibbles;
    if (lane() % 4 == 0) slice.headers[lane() / 4] = header;
  }

 private:
  static constexpr int kWords = TwelveBitSlice::kWords;

  __device__ static uint4 four_of(const std::uint32_t* words) {
    return {words[0], words[1], words[2], words[3]};
  }
  __device__ std::uint32_t nibbles_of(int word) const {
    return codes_[word] | __funnelshift_r(codes_[word + 1], codes_[word + 1], 4);
  }

  // Deals the warp's exceptions to its headers. Returns whether they fit.
  __device__ bool add_exceptions(std::uint32_t& header) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < 4 * kWords; ++i) {
      const std::uint32_t own = below_base_[i / 4] >> i % 4 * 8 & 0xff;
      for (unsigned lanes = __ballot_sync(kWholeWarp, own != 0); lanes != 0; lanes &= lanes - 1, ++count) {
        const int owner = __ffs(static_cast<int>(lanes)) - 1;
        const std::uint32_t below_base = __shfl_sync(kWholeWarp, own, owner);
        if (count == TwelveBitSlice::kHeaders || below_base > TwelveBitSlice::kMostBelowBase) return false;
        if (count == lane() / 4) header |= TwelveBitSlice::exception(owner, i / 4, i % 4, below_base);
      }
    }
    return true;
  }

  // Returns the address of the lane's high bytes.
  __device__ uint4 spill(SpillArea spills) const {
    const unsigned index = __shfl_sync(kWholeWarp, lane() == 0 ? atomicAdd(spills.count, 1) : 0, 0);
    if (index >= spills.capacity) return {};
    uint4* to = spills.slices[index].highs[lane()];
    to[0] = four_of(highs_);
    to[1] = four_of(highs_ + 4);
    const auto address = reinterpret_cast<std::uint64_t>(to);
    return {static_cast<std::uint32_t>(address), static_cast<std::uint32_t>(address >> 32)};
  }

  std::uint32_t lows_[kWords] = {};
  std::uint32_t highs_[kWords] = {};
  std::uint32_t codes_[kWords];
  std::uint32_t below_base_[kWords];
  std::uint32_t bases_;
};

__global__ void __launch_bounds__(kPackThreads)
    pack_twelve_bits_kernel(const __grid_constant__ PackArgs args) {
  wait_for_earlier_kernels();
  TwelveBitPacker(args.stored.strip(static_cast<int>(blockIdx.y)), static_cast<int>(blockIdx.x))
      .write(reinterpret_cast<TwelveBitSlice*>(args.tile())[threadIdx.x / kWarp], args.spills);
}

}  // namespace

void pack_tiles(Stream& stream, const PackArgs& args, int strips) {
  const Launch launch{dim3(args.tiles.depth_tiles, strips), kPackThreads};
  has_codes(args.tiles.format)               ? stream.launch<pack_codes_kernel>(launch, args)
  : args.tiles.format == Format::kTwelveBits ? stream.launch<pack_twelve_bits_kernel>(launch, args)
                                             : stream.launch<pack_lines_kernel>(launch, args);
}

}  // namespace forerun::cuda
