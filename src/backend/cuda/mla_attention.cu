// The MLA kernel. A cluster takes 16 heads of one row. The tiles of the row's list of keys are dealt
// round-robin to mla_shares() of its blocks, each with an online softmax, and these are folded in order. So
// the cells in which the keys lie change no bit. Four warps each have a slice of the cells' elements, both
// for the scores and for the values, and two more take turns to fetch the tiles.
#include "backend/cuda/attention.cuh"
#include "backend/cuda/cluster.cuh"
#include "backend/cuda/hopper.cuh"

namespace forerun::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMlaStages = 2;
constexpr int kMlaThreads = (kWarps + kMlaStages) * kWarp;
constexpr int kHeads = 16;
constexpr int kKeys = kWideStepKeys;  // of a tile
constexpr int kSteps = kMlaSliceSteps;
static_assert(kKeys == kWarp);
constexpr int kSlice = 16 * kSteps;
constexpr int kCellPieces = kMaxMlaKeyWidth / 8;  // of 8 elements
constexpr int kPitch = kCellPieces + 1;           // odd, so that 8 keys lie in different banks

// What a block receives from all shares, for the pieces of the output that it folds.
struct Inbox {
  float4 softmaxes[kMaxMlaShares][kWarp];
  float4 values[kCellPieces + kMaxMlaShares][kWarp];  // [its piece][share]
};

struct Shared {
  union {
    uint4 tiles[kMlaStages][kKeys * kPitch];
    Inbox inbox;
  };
  float4 scores[2][kWarps][kKeys / 8][kWarp];  // partial scores over each warp's slice
  std::uint64_t barriers[2 * kMlaStages + 1];

  // Every lane arrives at these barriers itself, since compute-sanitizer would otherwise report races.
  __device__ Barrier filled(int stage) const { return {shared_address(barriers + stage)}; }
  __device__ Barrier emptied(int stage) const { return filled(kMlaStages + stage); }
  __device__ Barrier received() const { return filled(2 * kMlaStages); }  // the inbox's
};

__device__ int warp() { return static_cast<int>(threadIdx.x) / kWarp; }

__device__ void await(Barrier barrier, int parity) {
  if constexpr (kIsHopper) {
    barrier.wait(parity);
  } else {
    while (!barrier.has_completed(parity)) continue;
  }
}

// A block's tiles start at `first`, and lie `round` keys apart.
struct Share {
  int count;  // of the row's shares
  int first;
  int round;

  __device__ explicit Share(const MlaKeys& keys)
      : count(kIsHopper ? mla_shares(keys.count) : 1), first(Cluster::rank() * kKeys), round(count * kKeys) {}
};

// Each lane names the cell of one key. Keys and elements that do not exist arrive as zeros.
__device__ void fetch_tile(const MlaAttentionOp& op, int own_cell, std::uint32_t tile) {
  const auto copy = [&](int key, int piece) {
    const int cell = __shfl_sync(kWholeWarp, own_cell, key);
    copy_async(tile + (key * kPitch + piece) * 16, op.cells[max(cell, 0)].data + 8 * piece,
               cell >= 0 && 8 * piece < op.queries.cols);
  };
  static_assert(kCellPieces == 2 * kWarp + 8);
#pragma unroll 2
  for (int first = 0; first < kKeys; first += 4) {
#pragma unroll
    for (int i = 0; i < 8; ++i) copy(first + i / 2, i % 2 * kWarp + lane());
    copy(first + lane() / 8, 2 * kWarp + lane() % 8);
  }
  commit_copies();
}

// The same with a bulk copy for each key, for a tile whose keys all exist. It leaves the elements past the
// keys' width as they are.
__device__ void copy_tile(const MlaAttentionOp& op, int own_cell, std::uint32_t tile, Barrier filled) {
  const int bytes = op.queries.cols * static_cast<int>(sizeof(Bf16));
  filled.arrive_expecting(bytes);
  copy_flat(tile + lane() * kPitch * 16, op.cells[own_cell].data, bytes, filled, cache_policy(false));
}

// One warp fetches every tile of its stage, and meanwhile prefetches the next to the L2 cache. Earlier rounds
// wrote the old keys, so those are fetched while the kernels before this one run.
__device__ void fetch_tiles(const MlaKeys& keys, Share share, int stage, Shared& shared) {
  const MlaAttentionOp& op = keys.op;
  const Batch& batch = op.batch;
  const Row row = batch.rows[keys.row];
  const int old_end =
      keys.listed > 0 ? 0 : min(far_end(row.position), batch.runs[row.run].cached) - keys.first_token;
  const int first = share.first + stage * share.round;
  const int step = kMlaStages * share.round;
  const auto look_up = [&](int start) {
    const int cell = start + lane() < keys.count ? keys.cell(start + lane()) : -1;
    for (int col = 0; cell >= 0 && col < op.queries.cols; col += kStrideUnit)
      prefetch_line(op.cells[cell].data + col);
    return cell;
  };
  if constexpr (kIsHopper) {
    for (int piece = op.queries.cols / 8; piece < kCellPieces; ++piece)
      shared.tiles[stage][lane() * kPitch + piece] = {};
    fence_async_proxy();
  }
  if (keys.are_selected) wait_for_earlier_kernels();
  int cell = look_up(first);
#pragma unroll 1
  for (int start = first, parity = 1; start < keys.count; start += step, parity ^= 1) {
    if (start + kKeys > old_end) wait_for_earlier_kernels();
    await(shared.emptied(stage), parity);
    const std::uint32_t tile = shared_address(shared.tiles[stage]);
    const bool is_bulk = kIsHopper && start + kKeys <= keys.count;
    if constexpr (kIsHopper) {
      if (is_bulk) copy_tile(op, cell, tile, shared.filled(stage));
    }
    if (!is_bulk) fetch_tile(op, cell, tile);
    cell = look_up(start + step);
    if (is_bulk) continue;
    await_copies<0>();
    shared.filled(stage).arrive();
  }
}

// A thread has two heads, 8 apart, and two neighbours of every 8 keys or elements.
class Attention {
 public:
  __device__ Attention(const MlaAttentionOp& op, int row, int first_head, Shared& shared)
      : op_(op), shared_(shared), row_(row), head_(first_head + lane() / 4) {}

  __device__ void run(int keys, Share share) {
    Softmax sinks[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (op_.sinks != nullptr && has(which)) sinks[which] = {op_.sinks[head_ + 8 * which] * kLog2E, 1};
    }
    wait_for_earlier_kernels();
    load_queries();
#pragma unroll 1
    for (int start = share.first, tile = 0; start < keys; start += share.round, ++tile) {
      const int stage = tile % kMlaStages;
      await(shared_.filled(stage), tile / kMlaStages % 2);
      add_tile(stage, keys - start);
      shared_.emptied(stage).arrive();
    }
    partial_.end_segment();
    if (share.count == 1) return write_own(sinks);
    if constexpr (kIsHopper) {
      exchange(share.count);
      fold_and_write(share.count, sinks);
    }
  }

 private:
  __device__ int item(int which) const { return (head_ + 8 * which) * op_.batch.rows.size + row_; }
  __device__ bool has(int which) const { return head_ + 8 * which < op_.heads(); }
  __device__ int out_pieces() const { return ceil_div(op_.out.cols, 8); }
  __device__ std::uint32_t own_piece(int stage, int key, int piece) const {
    return shared_address(shared_.tiles[stage] + key * kPitch + warp() * kSlice / 8 + piece);
  }
  __device__ float4 values(int piece) const {
    const float (&own)[4] = partial_.values[piece];
    return {own[0], own[1], own[2], own[3]};
  }

  __device__ void load_queries() {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int col = warp() * kSlice + i / 2 * 8 + lane() % 4 * 2;
      const float2 pair = has(i % 2) && col < op_.queries.cols
                              ? *reinterpret_cast<const float2*>(op_.queries.row<float>(item(i % 2)) + col)
                              : float2{};
      queries_[i / 4][i % 4] = pack_pair(pair.x, pair.y);
    }
  }

  __device__ void add_tile(int stage, int count) {
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        const uint4 b =
            load_operands(own_piece(stage, key + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2));
        mma(scores[key / 8], queries_[step], b.x, b.y);
        mma(scores[key / 8 + 1], queries_[step], b.z, b.w);
      }
    }
    add_slices(stage, scores);
    const auto is_key = [count](int key) { return key < count; };
    partial_.weigh<0>(scores, op_.scale * kLog2E, is_key);
    partial_.weigh<1>(scores, op_.scale * kLog2E, is_key);
    partial_.mix(scores, [&](int key, int element) {
      return load_transposed(own_piece(stage, key + lane() % 16, element / 8 + lane() / 16));
    });
  }

  __device__ void add_slices(int stage, float (&scores)[kKeys / 8][4]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i)
      shared_.scores[stage][warp()][i][lane()] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
    asm volatile("bar.sync 1, %0;" ::"n"(kWarps * kWarp) : "memory");
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      float4 sum{};
#pragma unroll
      for (const auto& other : shared_.scores[stage]) {
        const float4 part = other[i][lane()];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      scores[i][0] = sum.x, scores[i][1] = sum.y, scores[i][2] = sum.z, scores[i][3] = sum.w;
    }
  }

  __device__ void write_own(Softmax (&totals)[2]) const {
    const Fold first(totals[0], partial_.softmax[0]);
    const Fold second(totals[1], partial_.softmax[1]);
    if (warp() == 0) write_log_sums(totals);
    const float2 factors{1 / totals[0].total, 1 / totals[1].total};
#pragma unroll
    for (int i = 0; i < kSlice / 8; ++i) {
      const float4 own = values(i);
      write(warp() * kSlice / 8 + i, {first(0, own.x), first(0, own.y), second(0, own.z), second(0, own.w)},
            factors);
    }
  }

  // Sends piece i of the output to block i % shares, and waits for this block's own pieces.
  __device__ void exchange(int shares) const {
    const Barrier received = shared_.received();
    const int rank = Cluster::rank();
    if (threadIdx.x == 0) {
      received.init(1);
      received.arrive_expecting(shares * (1 + ceil_div(out_pieces() - rank, shares)) * kWarp *
                                sizeof(float4));
      publish_barriers();
    }
    __syncwarp();
    cluster_sync();  // the inbox overlays the tiles
    Inbox& inbox = shared_.inbox;
    const auto& [low, high] = partial_.softmax;
    for (int owner = warp(); owner < shares; owner += kWarps)
      send_to_block(owner, shared_address(&inbox.softmaxes[rank][lane()]),
                    float4{low.top, low.total, high.top, high.total}, received);
    const int first = warp() * kSlice / 8;
    int owner = first % shares;
    int place = first - owner + rank;
#pragma unroll
    for (int i = 0; i < kSlice / 8; ++i) {
      if (first + i < out_pieces())
        send_to_block(owner, shared_address(&inbox.values[place][lane()]), values(i), received);
      if (++owner == shares) owner = 0, place += shares;
    }
    received.wait(0);
  }

  __device__ void fold_and_write(int shares, const Softmax (&sinks)[2]) const {
    const Inbox& inbox = shared_.inbox;
#pragma unroll 1
    for (int place = warp() * shares; place + Cluster::rank() < out_pieces(); place += kWarps * shares) {
      Softmax totals[] = {sinks[0], sinks[1]};
      float4 sum{};
#pragma unroll 4
      for (int share = 0; share < shares; ++share) {
        const float4 theirs = inbox.softmaxes[share][lane()];
        const float4 part = inbox.values[place + share][lane()];
        const Fold first(totals[0], {theirs.x, theirs.y});
        const Fold second(totals[1], {theirs.z, theirs.w});
        sum = {first(sum.x, part.x), first(sum.y, part.y), second(sum.z, part.z), second(sum.w, part.w)};
      }
      if (place + Cluster::rank() == 0) write_log_sums(totals);
      write(place + Cluster::rank(), sum, {1 / totals[0].total, 1 / totals[1].total});
    }
  }

  __device__ void write_log_sums(const Softmax (&totals)[2]) const {
    if (op_.log_sums == nullptr || lane() % 4 != 0) return;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (has(which)) op_.log_sums[item(which)] = totals[which].log_sum();
    }
  }

  __device__ void write(int piece, float4 sums, float2 factors) const {
    const int col = 8 * piece + lane() % 4 * 2;
    const auto write_pair = [&](int which, float first, float second) {
      if (!has(which) || col >= op_.out.cols) return;
      *reinterpret_cast<std::uint32_t*>(op_.out.row<Bf16>(item(which)) + col) =
          pack_pair(first, col + 1 < op_.out.cols ? second : 0);
    };
    write_pair(0, sums.x * factors.x, sums.y * factors.x);
    write_pair(1, sums.z * factors.y, sums.w * factors.y);
  }

  const MlaAttentionOp& op_;
  Shared& shared_;
  int row_;
  int head_;
  std::uint32_t queries_[kSteps][4];
  RunningMix<kSlice> partial_;
};

struct MlaRows {
  MlaAttentionOp op;
  int first_row;  // a batch may have more rows than one grid
};

// The grid is (block of a cluster, tile of heads, row), so a row's clusters share their keys in the L2 cache.
__global__ void __launch_bounds__(kMlaThreads, 2) mla_attention_kernel(const __grid_constant__ MlaRows args) {
  const MlaAttentionOp& op = args.op;
  extern __shared__ __align__(16) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  let_next_kernel_start();
  const int row = args.first_row + static_cast<int>(blockIdx.z);
  if (op.batch.rows[row].run < 0) return wait_for_earlier_kernels();
  const MlaKeys keys(op, row);
  const Share share(keys);
  if (share.count > Cluster::blocks()) __trap();
  if (Cluster::rank() >= share.count) return;
  if (threadIdx.x < kMlaStages)
    shared.filled(lane()).init(kWarp), shared.emptied(lane()).init(kWarps * kWarp);
  if constexpr (kIsHopper) fence_async_proxy();
  __syncthreads();
  if (const int stage = uniform_warp() - kWarps; stage >= 0) return fetch_tiles(keys, share, stage, shared);
  Attention(op, row, static_cast<int>(blockIdx.y) * kHeads, shared).run(keys.count, share);
}

// An upper bound on mla_shares() for the batch's rows. It is the cluster's size.
int most_shares(const MlaAttentionOp& op) {
  int keys = op.max_length + kMaxNodes;
  if (op.batch.is_small) keys = lesser(keys, 2 * kShortContext);  // tokens and entries
  // After a selection come a window and its extra keys, or the tokens of an unfinished group.
  if (op.selected.width > 0 && (op.window > 0 || !op.entries.are_compressed()))
    keys = lesser(keys, op.selected.width + op.window + kMaxNodes + op.entries.ratio());
  return mla_shares(keys);
}

}  // namespace

void run(Stream& stream, const MlaAttentionOp& op) {
  static_assert(kWarps * kSlice == kMaxMlaKeyWidth);
  // The wide kernel needs enough heads to fill a wgmma, from one row or from several rows of a prompt, and
  // enough jobs to fill half of the multiprocessors.
  const int rows = op.batch.rows.size;
  const bool is_shared =
      2 * op.batch.prefill_rows > rows && op.selected.width == 0 && mla_rows_together(op) > 1;
  const int jobs = is_shared ? rows / mla_rows_together(op) : rows * ceil_div(op.heads(), kTileLines);
  const bool are_many = (op.heads() > kHeads || is_shared) && 2 * jobs > stream.multiprocessors();
  if (stream.is_hopper() && are_many && op.out.cols <= kMaxHeadDim) return attend_mla_wide(stream, op);
  const int blocks = stream.is_hopper() ? most_shares(op) : 1;
  constexpr int kMaxGridDepth = 65535;
  for (int first = 0; first < rows; first += kMaxGridDepth) {
    stream.launch<mla_attention_kernel>(
        {.grid = dim3(blocks, ceil_div(op.heads(), kHeads), lesser(rows - first, kMaxGridDepth)),
         .threads = kMlaThreads,
         .shared_bytes = sizeof(Shared),
         .cluster = blocks},
        MlaRows{op, first});
  }
}

}  // namespace forerun::cuda
