#pragma once

#include "backend/cuda/attention.cuh"
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/kv_tile.cuh"

namespace forerun::cuda::far {

constexpr int kThreads = kTileLines / 16 * kWarp;  // a warp has 16 lines, and a thread two of them

template <int Width>
struct KvTile {
  using Half = Lines<kTileKeys, Width>;
  static constexpr int kBytes = 2 * Half::kBytes;

  std::uint32_t base;

  __device__ Half keys() const { return {base}; }
  __device__ Half values() const { return {base + Half::kBytes}; }
};

// Iterates over a block's tiles of far keys. It takes the block's segments in order, and skips those of the
// other workers.
template <int Keys = kTileKeys>
struct Walk {
  int begin;
  int end;
  int workers;
  int key = end;
  int segment = 0;
  int stop = 0;  // the end of the current segment

  __device__ Walk(int first, int all_end, const AttentionArgs& args)
      : begin(first), end(all_end), workers(args.workers) {
    if (begin >= end) return;
    enter(segment_of(begin) + static_cast<int>(blockIdx.z) - args.near_blocks);
    key = max(key, begin / Keys * Keys);
  }
  __device__ bool goes_on() const { return key < end; }
  __device__ bool ends_segment() const { return key + Keys >= stop; }
  __device__ void advance() { ends_segment() ? enter(segment + workers) : void(key += Keys); }

 private:
  __device__ void enter(int next) {
    segment = next;
    key = segment_start(next);
    stop = min(segment_start(next + 1), end);
  }
};

// A cp.async pipeline of KV tiles, in which each warp fetches one KV block of every tile. Keys from the
// walk's end on, and blocks before a window, become zeros: their cells may hold NaNs, which a weight of 0
// would not cancel.
template <int Width, int Stages, bool InBytes, bool ForWgmma = true>
class Feed {
  static_assert(kTileKeys / kBlockTokens == kThreads / kWarp);
  static constexpr int kPieces = Width / 8;
  static constexpr int kByteTile = kBlockTokens * (Width + sizeof(float));
  static constexpr int kStageBytes =
      InBytes ? 2 * kTileKeys / kBlockTokens * kByteTile : KvTile<Width>::kBytes;
  static constexpr int kWidenedBytes = InBytes ? KvTile<Width>::kBytes : 0;

 public:
  static constexpr int kBytes = kWidenedBytes + Stages * kStageBytes;

  __device__ Feed(const unsigned char* memory, KvLayer cache, int kv_head, DeviceSpan<int> blocks,
                  Walk<> walk)
      : memory_(memory),
        first_block_(cache.keys(0, kv_head) + threadIdx.x % kWarp * 8),
        block_size_(static_cast<int>(cache.block_size())),
        blocks_(blocks.data),
        ahead_(walk) {
    look_up();
  }

  __device__ bool has_more() const { return ahead_.goes_on(); }

  // Once the walk has ended, after(tile) may fill the stage.
  __device__ void fetch(unsigned step, auto after) {
    if (has_more()) {
      fetch_block(step);
      ahead_.advance();
    } else {
      after(KvTile<Width>{shared_address(stage(step))});
    }
    look_up();
    commit_copies();
  }

  // Waits for the tile that starts at key `first`, and starts a fetch into the previous tile's stage.
  __device__ KvTile<Width> take(unsigned step, int first, auto after) {
    await_copies<Stages - 2>();
    if constexpr (kIsHopper && ForWgmma && !InBytes) fence_async_proxy();
    __syncthreads();
    if (step > 0) fetch(step - 1, after);
    if constexpr (InBytes) {
      const KvTile<Width> tile{shared_address(memory_)};
      widen(stage(step), tile.keys(), ahead_.end - first);
      widen(stage(step) + kByteTile, tile.values(), ahead_.end - first);
      if constexpr (kIsHopper && ForWgmma) fence_async_proxy();
      __syncthreads();
    }
    return {shared_address(InBytes ? memory_ : stage(step))};
  }

 private:
  __device__ static int own_key() { return static_cast<int>(threadIdx.x / kWarp) * kBlockTokens; }
  __device__ const unsigned char* stage(unsigned step) const {
    return memory_ + kWidenedBytes + step % Stages * kStageBytes;
  }
  // Reads the block table for 32 tiles at once: a load returns only after the copies before it, and so drains
  // the pipeline.
  __device__ void look_up() {
    if (ahead_.key / kTileKeys < first_listed_ + kWarp) return;
    first_listed_ = ahead_.key / kTileKeys;
    const int key = (first_listed_ + lane()) * kTileKeys + own_key();
    listed_ = blocks_[static_cast<unsigned>(max(min(key, ahead_.end - 1), 0)) / kBlockTokens];
  }

  __device__ void fetch_block(unsigned step) const {
    const int block = __shfl_sync(kWholeWarp, listed_, ahead_.key / kTileKeys - first_listed_);
    const Bf16* keys = first_block_ + std::int64_t{block} * block_size_;
    const int first = ahead_.key + own_key();
    const int count = first + kBlockTokens > ahead_.begin ? ahead_.end - first : 0;
    const std::uint32_t base = shared_address(stage(step));
    constexpr int kItems = InBytes ? 2 * kByteTile / 16 : kBlockTokens * kPieces;
    const std::uint32_t own =
        InBytes ? base + (threadIdx.x / kWarp * kItems + lane()) * 16
                : KvTile<Width>{base}.keys().at(own_key() + lane() / kPieces, lane() % kPieces);
#pragma unroll
    for (int item = 0; item < kItems; item += kWarp) {
      if constexpr (InBytes) {
        if (item + lane() < kItems) copy_async(own + item * 16, keys + item * 8, count > 0);
      } else {
        const int skipped = item / kPieces;  // lines, which change the swizzle
        const std::uint32_t to = (own ^ skipped % 8 * 16) + skipped * 128;
        const bool exists = skipped < count - lane() / kPieces;
        copy_async(to, keys + item * 8, exists);
        copy_async(to + KvTile<Width>::Half::kBytes, keys + kBlockTokens * Width + item * 8, exists);
      }
    }
  }

  __device__ static void widen(const unsigned char* tiles, Lines<kTileKeys, Width> to, int count) {
#pragma unroll
    for (int i = 0; i < kTileKeys * kPieces / kThreads; ++i) {
      const int key = i * (kThreads / kPieces) + static_cast<int>(threadIdx.x / kPieces);
      const int piece = static_cast<int>(threadIdx.x % kPieces);
      const unsigned char* tile = tiles + key / kBlockTokens * 2 * kByteTile;
      const float scale = reinterpret_cast<const float*>(tile + kBlockTokens * Width)[key % kBlockTokens];
      to.put(key, piece,
             widen_piece(reinterpret_cast<const uint2*>(tile)[key % kBlockTokens * kPieces + piece],
                         key < count ? scale : 0));
    }
  }

  const unsigned char* memory_;
  const Bf16* first_block_;
  int block_size_;
  const int* blocks_;
  Walk<> ahead_;
  int first_listed_ = -kWarp;
  int listed_ = 0;  // lane i has the warp's block of tile first_listed_ + i
};

}  // namespace forerun::cuda::far
