// The matmul on Hopper: a producer thread keeps a ring of stages filled with TMA, and two consumer warpgroups
// each compute half of a tile's outputs with wgmma.
//
// Split-K: the inputs are cut into segments, fixed by the weight's shape. Each is summed from zero, and they
// are added left to right. The few-row schedule spreads them over a thread block cluster, so that even a
// small weight keeps every multiprocessor reading. The wide schedule takes them one after the other, with a
// second accumulator. The bits are the same.
#pragma once

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/product.cuh"

namespace forerun::cuda::tiled {

constexpr int kMaxStages = 12;
constexpr int kBarrierBytes = 16 * kMaxStages;

struct Args {
  CUtensorMap in;
  int segments;  // a power of two
  int stages;
  int tile_rows;         // in the wide schedule
  int segment_unit = 1;  // a segment has a multiple of this many tiles
  int pace;              // cycles between the tiles that are fetched early
  bool holds_next;       // the next kernel starts only once this one's inputs are ready
  int inbox;             // where split-K's sums arrive in shared memory; 0 if they overwrite the ring
  int shrink_tiles;      // the leading clusters along z that compute a LoRA's A x
  Product product;
  Bf16* to_clear;      // the buffer for the next matmul's A x
  OwnRouting routing;  // empty unless the kernel routes

  __device__ int segment_start(int segment) const {
    return (product.weights.depth_tiles * segment >> (__ffs(segments * segment_unit) - 1)) * segment_unit;
  }
};

CUtensorMap describe_rows(const Product& product, int box_rows);
void multiply_spread(Stream& stream, Args args);
void multiply_wide(Stream& stream, Args args);
void dequantise_and_multiply(Stream& stream, Args args);  // through Product::bf16_scratch

template <class S>
HOST_DEVICE int stage_bytes(const CodeLayout& codes, int rows = S::kRows) {
  return round_up(S::kBoxes * rows * kLineBytes + S::tile_bytes(codes), 1024);
}

// Each stage has the inputs of a tile of rows and the matching weight tile. If `Paired`, the two blocks of a
// cluster have the same rows, and each multicasts half of them to both.
template <class S, bool Paired>
struct Ring {
  // Where lanes load weights or scales themselves, each arrives for itself, so that compute-sanitizer sees
  // the order of those loads. That costs about 2% of such a matmul.
  static constexpr bool kLanesArrive = Paired && (S::kIsWidened || S::kFormat == Format::kFp8);

  std::uint32_t base;
  int stages;
  const CodeLayout& codes;
  int rows = S::kRows;  // of a tile; the wide schedule may choose fewer
  int stage = 0;
  int parity = 0;

  __device__ int box_bytes() const { return rows * kLineBytes; }
  __device__ std::uint32_t barriers() const { return base + stages * stage_bytes<S>(codes, rows); }
  __device__ std::uint32_t inputs() const { return base + stage * stage_bytes<S>(codes, rows); }
  __device__ std::uint32_t weights() const { return inputs() + S::kBoxes * box_bytes(); }
  __device__ Barrier full() const { return {barriers() + 16 * stage}; }
  __device__ Barrier empty() const { return {barriers() + 16 * stage + 8}; }
  __device__ void advance() {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }

  __device__ void set_up() const {
    for (Ring each = *this; each.parity == 0; each.advance()) {
      each.full().init(1);
      each.empty().init((kLanesArrive ? kWarp + 1 : Paired ? 2 : 1) * S::kWarps);
    }
  }

  // `coming` is the number of rows that fetch_inputs() will bring, or 0 if the kernel's own norm writes them.
  __device__ void fetch_weights(const char* strip, int tile, std::uint64_t policy,
                                int coming = S::kRows) const {
    full().arrive_expecting(S::kBoxes * coming * kLineBytes + S::tile_bytes(codes));
    copy_flat(weights(), strip + tile * tile_bytes_of(S::kFormat, codes), S::tile_bytes(codes), full(),
              policy);
  }

  __device__ void fetch_inputs(const CUtensorMap* map, int tile, int first_row) const {
#pragma unroll
    for (int box = 0; box < S::kBoxes; ++box) {
      const std::uint32_t to = inputs() + box * box_bytes();
      const int col = (tile * S::kBoxes + box) * (kLineBytes / S::kInputSize);
      const int skipped = static_cast<int>(blockIdx.x % 2) * (rows / 2);
      Paired ? copy_box_to_pair(to + skipped * kLineBytes, map, col, first_row + skipped, full())
             : copy_box(to, map, col, first_row, full());
    }
  }

  // Frees a stage. Called by a whole warp.
  __device__ static void release(Barrier empty) {
    if (kLanesArrive) empty.arrive();
    if (kLanesArrive && lane() == 0) empty.arrive_in_block(static_cast<int>(1 - blockIdx.x % 2));
    if (Paired && !kLanesArrive && lane() < 2) empty.arrive_in_block(lane());
    if (!Paired && lane() == 0) empty.arrive();
  }

  // This warp's weights, relative to the start of a stage.
  __device__ WarpSlice own_slice() const {
    const WarpSlice own =
        WarpSlice::at<S::kFormat>(S::kBoxes * box_bytes() + threadIdx.x / kWarp * S::slice_bytes(codes));
    return {kept(own.codes), kept(own.steps)};
  }
  // Calls use(widen), where widen(group, operands) dequantises this warp's weights in the current stage.
  __device__ void with_widening(auto use) const {
    const WarpSlice own = own_slice();
    const auto run = [&](const CodeLayout& layout) {
      use([&](int group, GroupOperands& operands) {
        widen_codes<S::kFormat>(layout, own + inputs(), group, operands);
      });
    };
    if constexpr (S::kFormat == Format::kCodes && !Paired) {
      codes.specialise(run);
    } else if constexpr (S::kFormat == Format::kLowBits && S::kRows <= 32) {
      codes.specialise_low_bits(run);
    } else {
      run(codes);
    }
  }

  template <class Sum, int Size>
  __device__ void multiply(Sum (&sums)[Size], bool keep) const {
    using Of =
        std::conditional_t<is_fp8(S::kFormat), OfFp8, std::conditional_t<S::kHasScales, OfInt8, OfBf16>>;
    const std::uint64_t a = describe_operand(weights() + threadIdx.x / 128 * (kOperandBytes / 2));
    const std::uint64_t b = describe_operand(inputs());
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kLineBytes / 32; ++step)
      wgmma(Of{}, sums, a + 2 * step, b + 2 * step, keep || step > 0);
    wgmma_commit();
  }
};

}  // namespace forerun::cuda::tiled
