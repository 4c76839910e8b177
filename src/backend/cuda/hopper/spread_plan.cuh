// How a matmul of the few-row schedule shares the GPU with the kernels before and after it. These choices
// were measured on an H200, and change no bit.
#pragma once

#include "backend/cuda/hopper/own_norm.cuh"
#include "backend/cuda/hopper/own_route.cuh"

namespace forerun::cuda::tiled {

template <class S>
constexpr int kInboxBytes = S::kRows * kTileCols * sizeof(float);

// The pipeline depth. Three blocks of few rows fit a multiprocessor, so the next kernel's weights arrive
// while this one ends. A short segment is fetched whole before its inputs exist, and a block that has a
// multiprocessor to itself fetches as much.
template <class S>
int stages_for(const Stream& stream, const Product& product, int tiles, int blocks) {
  const CodeLayout& codes = product.weights.codes;
  const int multiprocessors = stream.multiprocessors();
  if (S::kRows <= 32 && blocks <= kMaxSegments && tiles <= 8) return tiles;  // such as a router
  const bool is_deep = S::kRows <= 32 && !S::kHasCodes && (tiles <= 5 || blocks <= multiprocessors);
  const bool is_long = tiles >= 64 && blocks <= 2 * multiprocessors;  // a third block would finish far later
  // Three blocks on one multiprocessor would end long after the others.
  const bool would_crowd = (S::kRows >= 32 || product.tiles.group_count == 1) && !S::kHasCodes &&
                           blocks > multiprocessors && 2 * blocks <= 3 * multiprocessors;
  const int fitting =
      ((is_deep || is_long || would_crowd ? 104 : 74) * 1024 - S::kGridBytes) / stage_bytes<S>(codes);
  const int most = S::tile_bytes(codes) < kOperandBytes ? kMaxStages : would_crowd ? 6 : 5;
  return lesser(lesser(greater(fitting, S::kRows > 32 ? 3 : 2), most), tiles);
}

// The cycles between early weight fetches. Issued all at once, they would hold up the loads of the short
// kernels that still run. The memory gives 16 KB in about 10 cycles. A grid too large to start at once is not
// paced.
inline int pace_for(int blocks, int tile_bytes, int multiprocessors) {
  const int cycles = blocks <= multiprocessors ? 16 : blocks <= 3 * multiprocessors ? 7 : 0;
  return blocks * cycles * (tile_bytes / 1024) / 16;
}

// The blocks with this much shared memory that a multiprocessor holds. Each also takes 1 KB for itself.
template <class S>
int blocks_fitting(int bytes) {
  return 228 * 1024 / (bytes + S::kGridBytes + 1024);
}

// Fills in `args`, and runs the norm first if the kernel cannot compute it. Returns the bytes of shared
// memory.
template <class S>
int plan_spread(Stream& stream, Args& args, dim3 grid) {
  Product& product = args.product;
  const int multiprocessors = stream.multiprocessors();
  const auto blocks = static_cast<int>(grid.x * grid.y * grid.z);
  const int tiles = ceil_div(product.weights.depth_tiles, args.segments);
  const int stage = stage_bytes<S>(product.weights.codes);
  args.stages = greater(stages_for<S>(stream, product, tiles, blocks), ceil_div(kInboxBytes<S> + 0, stage));
  if (S::kRows <= 32 && product.tiles.group_count == 1)
    args.pace = pace_for(blocks, S::tile_bytes(product.weights.codes), multiprocessors);
  // Blocks that start several matmuls ahead crowd the multiprocessors that were free first. Only a small
  // model's matmuls are so short that the next ones need that lead. A router's does not gain from it.
  args.holds_next = S::kRows > 16 || blocks * tiles >= 6 * multiprocessors || product.strips <= 4;

  if (args.segments == 1 || tiles > args.stages || !OwnNorm<S>::can_take(tiles)) norm_first(stream, product);
  const int tail = S::kHasScales        ? S::kRows * sizeof(float)
                   : product.has_norm() ? sizeof(OwnNorm<S>)
                   : S::kRoutes         ? sizeof(OwnRoute<S>)
                                        : 0;
  const int bytes = args.stages * stage + kBarrierBytes + 16 + tail;
  // An inbox of its own saves a barrier at the end. It must not keep another block from starting.
  const int more = bytes + kInboxBytes<S>;
  const bool has_room =
      blocks_fitting<S>(more) >= (2 * blocks <= multiprocessors ? 1 : lesser(blocks_fitting<S>(bytes), 3));
  if (args.segments == 1 || !has_room) return bytes;
  args.inbox = bytes;
  return more;
}

}  // namespace forerun::cuda::tiled
