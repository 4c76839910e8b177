// The MLA kernel. A cluster takes 16 heads of one row. Its blocks take the tiles of the row's list of keys
// round-robin, each with an online softmax, and these are folded in order. So the cells in which the keys lie
// change no bit. A warp has a slice of the cells' elements, both for the scores and for the values.
#include "backend/cuda/attention.cuh"
#include "backend/cuda/cluster.cuh"

namespace forerun::cuda {
namespace {

constexpr int kBlocks = kIsHopper ? kMlaShares : 1;
constexpr int kWarps = 4;
constexpr int kHeads = 16;
constexpr int kKeys = kWideStepKeys;  // of a tile
constexpr int kSteps = kMlaSliceSteps;
static_assert(kKeys == kWarp);
constexpr int kSlice = 16 * kSteps;
constexpr int kPitch = kSlice / 8 + 1;  // in pieces of 8 elements; odd, so that 8 keys lie in different banks

struct Shared {
  struct OfWarp {
    union {
      uint4 tiles[2][kKeys * kPitch];
      float4 values[2 * kSteps][kWarp];
    };
    float4 scores[2][kKeys / 8][kWarp];  // partial scores over the warp's slice
  } warps[kWarps];
  float4 softmaxes[kWarps * kWarp];
};

__device__ int warp() { return static_cast<int>(threadIdx.x) / kWarp; }

// A thread has two heads, 8 apart, and two neighbours of every 8 keys or elements.
class Attention {
 public:
  __device__ Attention(const MlaAttentionOp& op, Shared& shared)
      : op_(op),
        shared_(shared),
        row_(static_cast<int>(blockIdx.x) / kBlocks / ceil_div(op.heads(), kHeads)),
        head_(static_cast<int>(blockIdx.x) / kBlocks % ceil_div(op.heads(), kHeads) * kHeads + lane() / 4),
        first_col_(warp() * kSlice),
        steps_(min(max(op.queries.cols - first_col_, 0) / 16, kSteps)) {}

  __device__ void run() {
    if (op_.batch.rows[row_].run < 0) return;
    const int count = op_.keys(row_);
    const auto cell_of_lane = [&](int first) {
      return first + lane() < count ? op_.cell(row_, first + lane()) : -1;
    };
    int first = static_cast<int>(blockIdx.x) % kBlocks * kKeys;
    int next = cell_of_lane(first + kBlocks * kKeys);
    if (first < count) {
      fetch(cell_of_lane(first), 0);
      load_queries();
    }
    for (int phase = 0; first < count; first += kBlocks * kKeys, phase ^= 1) {
      __syncwarp();
      if (first + kBlocks * kKeys < count) fetch(next, phase ^ 1);
      next = cell_of_lane(first + 2 * kBlocks * kKeys);
      first + kBlocks* kKeys < count ? await_copies<1>() : await_copies<0>();
      __syncwarp();
      add_tile(phase, count - first);
    }
    finish();
  }

 private:
  __device__ int item(int which) const { return (head_ + 8 * which) * op_.batch.rows.size + row_; }
  __device__ bool has(int which) const { return head_ + 8 * which < op_.heads(); }
  __device__ std::uint32_t at(int phase, int key, int piece) const {
    return shared_address(shared_.warps[warp()].tiles[phase] + key * kPitch + piece);
  }

  __device__ void load_queries() {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int col = first_col_ + i / 2 * 8 + lane() % 4 * 2;
      const float2 pair = has(i % 2) && i / 4 < steps_
                              ? *reinterpret_cast<const float2*>(op_.queries.row<float>(item(i % 2)) + col)
                              : float2{};
      queries_[i / 4][i % 4] = pack_pair(pair.x, pair.y);
    }
  }

  // Each lane names the cell of one key. Keys and elements that do not exist arrive as zeros.
  __device__ void fetch(int own_cell, int phase) const {
    const auto* from = reinterpret_cast<const uint4*>(op_.cells.data + first_col_) + lane();
    const std::uint32_t pieces = kept(op_.cells.width / 8);  // of a cell
    const std::uint32_t to = kept(at(phase, 0, lane()));
    int cells[kKeys];
#pragma unroll
    for (int key = 0; key < kKeys; ++key) cells[key] = __shfl_sync(kWholeWarp, own_cell, key);
    const bool is_inside = lane() < 2 * steps_;
    if (lane() < 2 * kSteps) {
#pragma unroll
      for (int key = 0; key < kKeys; ++key)
        copy_async(to + key * kPitch * 16,
                   from + std::uint64_t{pieces} * static_cast<unsigned>(max(cells[key], 0)),
                   is_inside && cells[key] >= 0);
    }
    commit_copies();
  }

  __device__ void add_tile(int phase, int count) {
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        const uint4 b =
            load_operands(at(phase, key + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2));
        mma(scores[key / 8], queries_[step], b.x, b.y);
        mma(scores[key / 8 + 1], queries_[step], b.z, b.w);
      }
    }
    add_slices(phase, scores);
    const auto is_key = [count](int key) { return key < count; };
    partial_.weigh<0>(scores, op_.scale * kLog2E, is_key);
    partial_.weigh<1>(scores, op_.scale * kLog2E, is_key);
    partial_.mix(scores, [&](int key, int element) {
      return load_transposed(at(phase, key + lane() % 16, element / 8 + lane() / 16));
    });
  }

  __device__ void add_slices(int phase, float (&scores)[kKeys / 8][4]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i)
      shared_.warps[warp()].scores[phase][i][lane()] = {scores[i][0], scores[i][1], scores[i][2],
                                                        scores[i][3]};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      float4 sum{};
#pragma unroll
      for (const Shared::OfWarp& other : shared_.warps) {
        const float4 part = other.scores[phase][i][lane()];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      scores[i][0] = sum.x, scores[i][1] = sum.y, scores[i][2] = sum.z, scores[i][3] = sum.w;
    }
  }

  // Each block folds and writes a share of the elements.
  __device__ void finish() {
    partial_.end_segment();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const float (&own)[4] = partial_.values[i];
      shared_.warps[warp()].values[i][lane()] = {own[0], own[1], own[2], own[3]};
    }
    const auto& [low, high] = partial_.softmax;
    shared_.softmaxes[threadIdx.x] = {low.top, low.total, high.top, high.total};
    Cluster::sync();
    constexpr int kOwn = ceil_div(2 * kSteps, kBlocks);
    const int rank = Cluster::rank();
    Softmax states[2];
    float4 sums[kOwn] = {};
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (op_.sinks != nullptr && has(which)) states[which] = {op_.sinks[head_ + 8 * which] * kLog2E, 1};
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const Shared& other = Cluster::in_block(block, shared_);
      const float4 theirs = other.softmaxes[threadIdx.x];
      const Fold first(states[0], {theirs.x, theirs.y});
      const Fold second(states[1], {theirs.z, theirs.w});
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const float4 part = other.warps[warp()].values[min(rank + i * kBlocks, 2 * kSteps - 1)][lane()];
        sums[i] = {first(sums[i].x, part.x), first(sums[i].y, part.y), second(sums[i].z, part.z),
                   second(sums[i].w, part.w)};
      }
    }
    Cluster::sync();
    const float factors[] = {1 / states[0].total, 1 / states[1].total};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (rank + i * kBlocks >= 2 * kSteps) break;
      const int col = first_col_ + (rank + i * kBlocks) * 8 + lane() % 4 * 2;
      write(0, col, sums[i].x * factors[0], sums[i].y * factors[0]);
      write(1, col, sums[i].z * factors[1], sums[i].w * factors[1]);
    }
  }

  __device__ void write(int which, int col, float first, float second) const {
    if (!has(which) || col >= op_.out.cols) return;
    *reinterpret_cast<std::uint32_t*>(op_.out.row<Bf16>(item(which)) + col) =
        pack_pair(first, col + 1 < op_.out.cols ? second : 0);
  }

  const MlaAttentionOp& op_;
  Shared& shared_;
  int row_;
  int head_;
  int first_col_;
  int steps_;  // the mma steps of 16 elements that this warp's slice really has
  std::uint32_t queries_[kSteps][4];
  RunningMix<kSlice> partial_;
};

// A row's clusters are neighbours, so they share their keys in the L2 cache.
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    mla_attention_kernel(const __grid_constant__ MlaAttentionOp op) {
  extern __shared__ __align__(16) unsigned char memory[];
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Attention(op, *reinterpret_cast<Shared*>(memory)).run();
}

}  // namespace

void run(Stream& stream, const MlaAttentionOp& op) {
  static_assert(kWarps * kSlice == kMaxMlaKeyWidth);
  // Fewer heads would leave most of a wgmma idle, and fewer rows most multiprocessors.
  const bool are_many = op.heads() > kHeads &&
                        2 * op.batch.rows.size * ceil_div(op.heads(), kTileLines) > stream.multiprocessors();
  if (stream.is_hopper() && are_many && op.out.cols <= kMaxHeadDim) return attend_mla_wide(stream, op);
  const int blocks = stream.is_hopper() ? kMlaShares : 1;
  stream.launch<mla_attention_kernel>(
      {.grid = dim3(op.batch.rows.size * ceil_div(op.heads(), kHeads) * blocks),
       .threads = kWarps * kWarp,
       .shared_bytes = sizeof(Shared),
       .cluster = blocks},
      op);
}

}  // namespace forerun::cuda
