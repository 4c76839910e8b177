// The shared memory and the producer warpgroup of attention_wide.cu. A *job* is a tile of rows for one KV
// head. One warp looks up the next job, and the other three fetch its queries, keys and values. All run ahead
// of the consumers, also into the next job.
#pragma once

#include <climits>

#include "backend/cuda/far_lines.cuh"
#include "backend/cuda/hopper/channel.cuh"

namespace forerun::cuda::far {

constexpr int kConsumerWarps = kWideLines / 16;
static_assert(kNearKeys == kBlockTokens);

// The lines of a tile that whole rows fill.
__device__ inline int used_lines(int group) { return kWideLines / group * group; }

struct Job {
  int first_row;
  int rows;  // 0 ends the block
  int kv_head;
  int slot;
  int far_begin;
  int far_end;
  bool has_new_keys;  // among the far ones
  bool is_prefill;
  bool shares_keys;           // as in Batch; all rows then count as row 0 among the near keys
  int2 spans[kWideLines];     // Line::span_of()
  uchar2 places[kWideLines];  // each line's row in the job, and its head in the group
  int first_head;

  // In a tree, each row has its own lines in a tile of near keys. In prefill the rows' keys overlap, and a
  // tile has whole KV blocks.
  __device__ int rows_in_near_tile(int keys) const {
    return shares_keys ? kWideLines : is_prefill ? keys - 2 * kNearKeys : keys / kNearKeys;
  }
  __device__ int near_row(int row) const { return shares_keys ? min(row, 0) : row; }
  __device__ int near_stride() const { return is_prefill ? 1 : kNearKeys; }
  __device__ int first_near_line() const { return is_prefill ? (spans[0].y + 1) % kBlockTokens : 0; }

  __device__ Line line(int index) const {
    const uchar2 place = places[index];
    return place.x < rows ? Line::of(first_row + place.x, first_head + place.y, spans[index]) : Line{};
  }
};

template <int Width>
struct Room {
  static constexpr bool kIsWidest = Width > kMaxTiledHeadDim;
  static constexpr int kKeys = kIsWidest ? kTileKeys : 2 * kTileKeys;  // in a tile
  static constexpr int kStages = Width > 64 ? 2 : 4;
  using Tile = Lines<kKeys, Width>;
  using Queries = Lines<kWideLines, Width>;

  unsigned char tile_bytes[2][kStages][Tile::kBytes];  // keys, then values
  unsigned char query_bytes[Queries::kBytes];
  float4 folded[kIsWidest ? 1 : kWideLines * Width / 4];
  Job jobs[2];
  Channel<kStages> tiles[2];
  Channel<1> queries;
  Channel<2> job;
  std::uint64_t far_fetched_word;
  // [warpgroup][step % 2]: set to step + 1 if any warp must rescale between the tile's halves.
  unsigned rescaled_steps[2][2];

  // Completes whenever a job's last far keys are on their way.
  __device__ Barrier far_fetched() const { return {shared_address(&far_fetched_word)}; }
  __device__ Tile tile(int half, unsigned step) const {
    return {shared_address(tile_bytes[half][step % kStages])};
  }
  __device__ Queries query_lines() const { return {shared_address(query_bytes)}; }

  // Called by one warp at the start. No copy writes the lines after the last whole group, and NaNs in them
  // would keep their warp off the softmax's fast path.
  __device__ void clear(int group) {
    for (int line = used_lines(group); line < kWideLines && lane() < Queries::kPieces; ++line)
      query_lines().put(line, lane(), {});
    if (lane() < 4) rescaled_steps[lane() / 2][lane() % 2] = 0;
    fence_async_proxy();
  }

  // Calls visit(job, index) for each of the block's jobs. A whole warp calls it.
  __device__ void for_each_job(auto visit) const {
    for (unsigned index = 0;; ++index) {
      job.await_full(index);
      if (uniform(jobs[index % 2].rows) == 0) return;
      visit(jobs[index % 2], index);
      job.release(index);
    }
  }
};

struct WideArgs {
  CUtensorMap cache;  // its rows are the keys and values of all cells and heads
  CUtensorMap queries;
  AttentionArgs attention;
  int row_tiles;
  unsigned* counter;  // deals out the jobs after each block's first; if null, the blocks take turns
};

template <int Width, bool Spread>
class Producer {
 public:
  __device__ Producer(const WideArgs& args, Room<Width>& room)
      : wide_(args), args_(args.attention), room_(room) {}

  __device__ void run(int warp) {
    if (warp == 3) return deal_jobs();
    if (warp == 2) {
      room_.for_each_job([&](const Job& job, unsigned index) { fetch_queries(job, index); });
    } else {
      room_.for_each_job([&](const Job& job, unsigned) {
        fetch_far(job, warp);
        if (threadIdx.x == 0) room_.far_fetched().arrive();
        for (int first = 0; !Spread && args_.finishes && first < job.rows;
             first += job.rows_in_near_tile(kKeys))
          job.is_prefill ? fetch_near_of_chunk(job, first, warp) : fetch_near_of_tree(job, first, warp);
      });
    }
    commit_copies();
    await_copies<0>();
  }

 private:
  static constexpr int kPieces = Width / 8;
  static constexpr int kKeys = Room<Width>::kKeys;
  static constexpr int kBlocks = kKeys / kBlockTokens;  // in a tile

  __device__ void deal_jobs() const {
    const unsigned tiles = wide_.row_tiles;
    const unsigned items = tiles * args_.cache.heads.kv;
    unsigned index = 0;
    for (unsigned item = blockIdx.x; item < items; item = next_item(item, items)) {
      // A prompt's last rows take longest, so they start first.
      const RowTile<kWideLines> rows(args_, Spread ? item % tiles : tiles - 1 - item % tiles, item / tiles);
      if (!describe(rows, room_.jobs[index % 2])) continue;
      room_.job.publish(index);
      // Claimed any sooner, the next job might wait here while another block is idle.
      if (items > gridDim.x) room_.far_fetched().wait(static_cast<int>(index % 2));
      room_.job.await_empty(++index);
    }
    if (lane() == 0) room_.jobs[index % 2].rows = 0;
    room_.job.publish(index);
    if (blockIdx.x + blockIdx.z == 0) wait_for_earlier_kernels();
  }

  // There are exactly `items` increments, so atomicInc() wraps the counter back to 0.
  __device__ unsigned next_item(unsigned item, unsigned items) const {
    if (items <= gridDim.x || wide_.counter == nullptr) return item + gridDim.x;
    wait_for_earlier_kernels();
    return gridDim.x + uniform(lane() == 0 ? static_cast<int>(atomicInc(wide_.counter, items - 1)) : 0);
  }

  // Returns false if there is nothing to do.
  __device__ bool describe(const RowTile<kWideLines>& rows, Job& job) const {
    int begin = INT_MAX;
    int end = 0;
    const int group = args_.cache.heads.group();
#pragma unroll
    for (int first = 0; first < kWideLines; first += kWarp) {
      const int line = first + lane();
      job.places[line] = make_uchar2(line / group, line % group);
      if (line >= rows.rows * group) continue;
      const int2 span = job.spans[line] = Line::span_of(args_, rows.first_row + line / group);
      begin = min(begin, span.x);
      end = max(end, far_end(span.y));
    }
    begin = __reduce_min_sync(kWholeWarp, begin);
    end = __reduce_max_sync(kWholeWarp, end);
    if (lane() == 0) {
      job.first_row = rows.first_row, job.rows = rows.rows, job.kv_head = rows.kv_head,
      job.slot = rows.run.slot;
      job.first_head = rows.kv_head * group, job.far_begin = begin, job.far_end = end;
      job.has_new_keys = round_up(end, int{kBlockTokens}) > rows.run.cached;
      job.is_prefill = rows.run.is_prefill;
      job.shares_keys = args_.batch.shares_keys;
    }
    __syncwarp();
    return Spread ? Walk<kKeys>(begin, end, args_).goes_on() : rows.rows > 0;
  }

  // Unused lines get later rows' queries, and their results are dropped.
  __device__ void fetch_queries(const Job& job, unsigned index) const {
    const int group = args_.cache.heads.group();
    room_.queries.await_empty(index);
    wait_for_earlier_kernels();
    room_.queries.publish_before_tma(index, used_lines(group) * Width * static_cast<int>(sizeof(Bf16)));
    if (const int element = lane() * 64; element < Width)
      copy_box(room_.query_lines().at(0, element / 8), &wide_.queries, element, job.first_head, job.first_row,
               room_.queries.full(index));
  }

  // The line of a cell's key (half 0) or value (half 1) in the cache.
  __device__ int line_of(int cell, int kv_head, int half) const {
    return (args_.cache.tile_of(cell / kBlockTokens, kv_head) + half) * kBlockTokens + cell % kBlockTokens;
  }

  // Fetches the first `count` keys of the tile that starts at `first_key`, in whole KV blocks. A lane copies
  // 64 elements of one. Blocks with no key from job.far_begin to `end` come from outside the tensor, as
  // zeros.
  __device__ void fetch_blocks(const Job& job, int half, int first_key, int count, int end, bool are_new) {
    const int own_key = lane() % kBlocks * kBlockTokens;
    const int element = lane() / kBlocks * 64;
    const int key = first_key + own_key;
    const bool is_seen = key + kBlockTokens > job.far_begin && key < end;
    const int line =
        is_seen ? line_of(args_.batch.blocks[job.slot][key / kBlockTokens] * kBlockTokens, job.kv_head, half)
                : -kBlockTokens;
    if (are_new) wait_for_earlier_kernels();
    Channel<Room<Width>::kStages>& channel = room_.tiles[half];
    channel.await_empty(step_);
    channel.publish_before_tma(step_,
                               round_up(count, int{kBlockTokens}) * Width * static_cast<int>(sizeof(Bf16)));
    if (element < Width && own_key < count)
      copy_box(room_.tile(half, step_).at(own_key, element / 8), &wide_.cache, element, line,
               channel.full(step_));
    ++step_;
  }

  // The near keys follow the far ones, so this sequence has written every cell of the last block.
  __device__ void fetch_far(const Job& job, int half) {
    for (Walk<kKeys> walk(job.far_begin, job.far_end, args_); walk.goes_on(); walk.advance())
      fetch_blocks(job, half, walk.key, kKeys, walk.end, job.has_new_keys);
  }

  // These two fetch the near keys of the job's rows from `first` on.
  __device__ void fetch_near_of_chunk(const Job& job, int first, int half) {
    const int first_key = job.spans[0].y + first + 1 - kNearKeys - job.first_near_line();
    const int end =
        job.spans[0].y + job.near_row(min(job.rows, first + job.rows_in_near_tile(kKeys)) - 1) + 1;
    fetch_blocks(job, half, first_key, end - first_key, end, true);
  }

  __device__ void fetch_near_of_tree(const Job& job, int first, int half) {
    int cells[kKeys / kWarp];
#pragma unroll
    for (int i = 0; i < kKeys / kWarp; ++i)
      cells[i] = near_cell(job, first + 2 * i + lane() / kNearKeys, lane() % kNearKeys);
    wait_for_earlier_kernels();
    room_.tiles[half].await_empty(step_);
#pragma unroll
    for (int i = 0; i < kKeys / kWarp; ++i) {
      if (first + 2 * i >= job.rows) break;
      const int own = cells[i] >= 0 ? line_of(cells[i], job.kv_head, half) : -1;
#pragma unroll 4
      for (int line = lane() / kPieces; line < kWarp; line += kWarp / kPieces) {
        const int source = __shfl_sync(kWholeWarp, own, line);
        copy_async(room_.tile(half, step_).at(i * kWarp + line, lane() % kPieces),
                   args_.cache.data + lane() % kPieces * 8 + std::int64_t{max(source, 0)} * Width,
                   source >= 0);
      }
    }
    room_.tiles[half].publish(step_++);
  }

  // The cell of a near key of one of the job's rows, or -1 if the row does not see it.
  __device__ int near_cell(const Job& job, int own_row, int key) const {
    if (own_row >= job.rows) return -1;
    const Line line = job.line(own_row * args_.cache.heads.group());
    const int cell = args_.batch.near_cells[line.row][key];
    return args_.batch.rows[line.row].run >= 0 && key >= line.first_near ? cell : -1;
  }

  const WideArgs& wide_;
  const AttentionArgs& args_;
  Room<Width>& room_;
  unsigned step_ = 0;  // KV tiles so far
};

}  // namespace forerun::cuda::far
