// MLA for many rows, with the arithmetic of mla_attention.cu. A job is 64 heads of one row. The keys are
// split four ways, as among a cluster's blocks there, and one block takes the four shares in turn.
#include "backend/cuda/hopper/attention_512.cuh"

namespace forerun::cuda {
namespace staged {
namespace {

class MlaJob {
 public:
  using Args = MlaAttentionOp;
  static constexpr int kKeyWidth = kMaxMlaKeyWidth;
  static constexpr int kSliceSteps = kMlaSliceSteps;
  static constexpr bool kKeysAreValues = true;

  HOST_DEVICE static int count(const Args& op) {
    return op.batch.rows.size * ceil_div(op.heads(), int{kTileLines});
  }
  __device__ static float4* fold_scratch(const Args& op) { return static_cast<float4*>(op.scratch); }

  __device__ static Softmax first_softmax(const Args& op, int index, int which) {
    const int head = first_head_of(op, index) + own_line(which);
    return op.sinks != nullptr && head < op.heads() ? Softmax{op.sinks[head] * kLog2E, 1} : Softmax{};
  }

  __device__ MlaJob(const Args& op, int index)
      : op_(op),
        row_(index / ceil_div(op.heads(), int{kTileLines})),
        first_head_(first_head_of(op, index)),
        keys_(op.batch.rows[row_].run < 0 ? 0 : op.keys(row_)) {}

  __device__ bool goes_on() const { return first_ < keys_; }
  __device__ bool ends_segment() const { return first_ + 2 * kRound >= keys_; }
  __device__ void advance() {
    const int next_share = first_ % kRound + kStepKeys;
    first_ = !ends_segment() ? first_ + 2 * kRound : next_share < kRound ? next_share : keys_;
  }

  __device__ int width() const { return op_.queries.cols; }
  __device__ static int value_offset() { return 0; }
  __device__ float scale() const { return op_.scale * kLog2E; }

  __device__ const Bf16* key(int i) const {
    const int key = first_ + i / kStepKeys * kRound + i % kStepKeys;
    return key < keys_ ? op_.cells[op_.cell(row_, key)].data : nullptr;
  }

  __device__ int2 seen(int /*which*/) const {
    const int left = keys_ - first_;
    return {0, left > kRound ? kStepKeys + left - kRound : min(left, kStepKeys)};
  }

  __device__ void load_queries(Lines<kTileKeys, kKeyWidth> to) const {
    constexpr int kPieces = kKeyWidth / 8;
    constexpr int kAtOnce = 6;  // pieces in flight
    if (const int head = first_head_ + group_thread(); group_thread() < kTileLines && head < op_.heads())
      prefetch_flat(query(head), width() * static_cast<int>(sizeof(float)));
#pragma unroll 1
    for (int first = group_thread(); first < kTileLines * kPieces; first += kAtOnce * kGroup) {
      float4 fours[kAtOnce][2] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int head = first_head_ + (first + i * kGroup) / kPieces;
        const int col = (first + i * kGroup) % kPieces * 8;
        if (head >= op_.heads() || col >= width()) continue;
        fours[i][0] = __ldcg(reinterpret_cast<const float4*>(query(head) + col));
        fours[i][1] = __ldcg(reinterpret_cast<const float4*>(query(head) + col + 4));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint2 low = pack_four(fours[i][0]);
        const uint2 high = pack_four(fours[i][1]);
        to.put((first + i * kGroup) / kPieces, (first + i * kGroup) % kPieces,
               {low.x, low.y, high.x, high.y});
      }
    }
  }

  __device__ void finish(const RunningMix<kOwnValues>& mix, int first) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int head = first_head_ + own_line(which);
      if (head >= op_.heads()) continue;
      Bf16* out = op_.out.row<Bf16>(head * op_.batch.rows.size + row_);
      const float factor = 1 / mix.softmax[which].total;
#pragma unroll
      for (int i = 0; i < kOwnValues / 8; ++i) {
        const int col = first + i * 8 + lane() % 4 * 2;
        const float* own = mix.values[i] + 2 * which;
        const std::uint32_t pair = pack_pair(own[0] * factor, col + 1 < op_.out.cols ? own[1] * factor : 0);
        if (col < op_.out.cols) *reinterpret_cast<std::uint32_t*>(out + col) = pair;
      }
    }
  }

 private:
  static constexpr int kRound = kMlaShares * kStepKeys;  // the keys from one step of a share to its next

  __device__ static int first_head_of(const Args& op, int index) {
    return index % ceil_div(op.heads(), int{kTileLines}) * kTileLines;
  }
  __device__ const float* query(int head) const {
    return op_.queries.row<float>(head * op_.batch.rows.size + row_);
  }

  const Args& op_;
  int row_;
  int first_head_;
  int keys_;
  int first_ = 0;  // the tile's first key
};

}  // namespace
}  // namespace staged

void attend_mla_wide(Stream& stream, const MlaAttentionOp& op) { staged::launch<staged::MlaJob>(stream, op); }

}  // namespace forerun::cuda
