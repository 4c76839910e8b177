// The launcher of GQA: it chooses the kernels for a batch.
#include <algorithm>

#include "backend/cuda/attention.cuh"

namespace forerun::cuda {
namespace {

// Up to this many rows per run, on average, attend_far() may take the near keys too.
constexpr int kMaxRowsToFinish = 8;

int max_segments(const AttentionSpace& space) { return segment_of(space.max_length - 1) + 1; }

// Whether the heads are too wide for KV tiles in shared memory.
bool is_large_head(const Stream& stream, Heads heads) {
  return heads.stride > kMaxTiledHeadDim &&
         (heads.stride != kHopperTiledHeadDim || heads.is_int8 || !stream.is_hopper());
}

// The most rows for split-KV. With more, the partial results would cost more than the split gains.
int max_spread_rows(Heads heads) { return heads.stride > kMaxTiledHeadDim ? 64 : 128; }

std::size_t max_parts(Heads heads, const AttentionSpace& space) {
  const int spread = lesser(space.max_rows, max_spread_rows(heads)) * (max_segments(space) + 1);
  return std::size_t{1} * heads.queries * greater(space.max_rows, spread);
}

std::size_t fold_bytes(const Stream& stream, Heads heads) {
  const bool is_mla = heads.queries == 0;
  return is_mla || heads.stride > kMaxTiledHeadDim ? fold_scratch_bytes(stream) : 0;
}

int lines_in_tile(const Stream& stream, Heads heads, const Batch& batch) {
  const int lines = batch.rows.size * heads.group();
  if (is_large_head(stream, heads) || (heads.group() <= kFewLines && lines <= kFewLines * batch.runs.size))
    return kFewLines;
  const bool are_many = lines * heads.stride >= kWideLines * 128 * batch.runs.size;
  // Blocks of kTileLines fit on a multiprocessor beside the matmul's, so they start early. In a small round,
  // that outweighs reading the keys again.
  const bool is_small = batch.is_small && heads.stride <= kMaxTiledHeadDim;
  if (are_many && !is_small && stream.is_hopper() && !heads.is_int8) return kWideLines;
  return heads.stride > kMaxTiledHeadDim ? kFewLines : kTileLines;
}

// The blocks per tile and KV head that it takes to fill the GPU.
int workers_wanted(const Stream& stream, const AttentionArgs& args, int lines) {
  const Heads heads = args.cache.heads;
  const int multiprocessors = stream.multiprocessors();
  if (lines == kWideLines)
    return multiprocessors / (ceil_div(args.batch.rows.size * heads.group(), kWideLines) * heads.kv);
  if (!is_large_head(stream, heads) && 10 * args.batch.runs.size * heads.kv >= 9 * multiprocessors) return 1;
  return ceil_div(2 * multiprocessors, row_tiles(args, lines) * heads.kv);
}

}  // namespace

std::size_t attention_scratch_bytes(const Stream& stream, Heads heads, const AttentionSpace& space) {
  return fold_bytes(stream, heads) +
         max_parts(heads, space) * (heads.stride * sizeof(float) + sizeof(Softmax));
}

void run(Stream& stream, const AttentionOp& op) {
  const auto& [queries, cache, batch, space, out, log_sums] = op;
  const Heads heads = cache.heads;
  auto* values = reinterpret_cast<float*>(static_cast<char*>(space.scratch) + fold_bytes(stream, heads));
  AttentionArgs args{.queries = queries,
                     .cache = cache,
                     .batch = batch,
                     .out = out,
                     .scale = kLog2E / std::sqrt(static_cast<float>(heads.head_dim)),
                     .softmaxes = reinterpret_cast<Softmax*>(values + max_parts(heads, space) * heads.stride),
                     .values = values,
                     .folds = static_cast<float4*>(space.scratch),
                     .log_sums = log_sums};
  const int lines = lines_in_tile(stream, heads, batch);
  args.workers = batch.rows.size <= max_spread_rows(heads)
                     ? std::clamp(workers_wanted(stream, args, lines), 1, max_segments(space))
                     : 1;
  args.spread = args.workers > 1;
  args.parts = args.spread ? max_segments(space) + 1 : 1;
  if (is_large_head(stream, heads)) return attend_large_head(stream, args);
  // Trees have other near keys in every row, which the merge kernel fetches faster.
  const bool is_mostly_prefill = batch.shares_keys || 2 * batch.prefill_rows > batch.rows.size;
  args.finishes =
      !args.spread && !heads.is_int8 &&
      (lines == kWideLines ? is_mostly_prefill : batch.rows.size <= kMaxRowsToFinish * batch.runs.size);
  if (args.spread && !heads.is_int8 && lines != kWideLines) {
    // A block takes at most kNearRows rows, one after the other. So up to four rows get a block each.
    const int most_rows = lesser(lines / heads.group(), batch.rows.size);  // in a tile
    args.near_blocks = greater(ceil_div(most_rows, kNearRows), lesser(most_rows, 4));
  }
  lines == kWideLines ? attend_wide(stream, args) : attend_far(stream, args, lines);
  if (!args.finishes) merge_parts(stream, args);
}

}  // namespace forerun::cuda
