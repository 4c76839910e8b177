// MLA for many rows, with the arithmetic of mla_attention.cu. A job is 64 heads of one row, or all heads of a
// few rows of a prompt. The keys are split into shares, as among a cluster's blocks there, and one block
// takes the shares in turn.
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
    return round_up(op.batch.rows.size, mla_rows_together(op)) * head_tiles(op);
  }
  __device__ static float4* fold_scratch(const Args& op) { return static_cast<float4*>(op.scratch); }

  __device__ static Softmax first_softmax(const Args& op, int index, int which) {
    const int head = (index % head_tiles(op) * kTileLines + own_line(which)) % op.heads();
    return op.sinks != nullptr ? Softmax{op.sinks[head] * kLog2E, 1} : Softmax{};
  }

  // Every row has a job. Where prompt rows are taken together, the first row's job does them all, and the
  // others' jobs are empty. Jobs are numbered so that the non-empty ones are adjacent, which spreads them
  // evenly over the blocks.
  __device__ MlaJob(const Args& op, int index) : op_(op), first_head_(index % head_tiles(op) * kTileLines) {
    const int together = mla_rows_together(op);
    const int groups = ceil_div(op.batch.rows.size, together);
    row_ = index / head_tiles(op) % groups * together + index / head_tiles(op) / groups;
    if (row_ >= op.batch.rows.size || op.batch.rows[row_].run < 0) return;
    if (const SequenceRows run = op.batch.runs[op.batch.rows[row_].run]; together > 1 && run.is_prefill) {
      const int first = row_ - (row_ - run.first_row) % together;
      const int last = min(first + together, run.first_row + run.rows) - 1;
      const MlaKeys most(op, last);
      const int fewest = op.batch.rows[first].position + 1;
      if (!most.are_selected && most.count == fewest + last - first &&
          mla_shares(fewest) == mla_shares(most.count)) {
        if (row_ != first) return;
        row_ = last, rows_before_ = last - first;
      }
    }
    keys_ = MlaKeys(op, row_).count;
    round_ = mla_shares(keys_) * kStepKeys;
  }

  __device__ bool goes_on() const { return first_ < keys_; }
  __device__ bool ends_segment() const { return first_ + 2 * round_ >= keys_; }
  __device__ void advance() {
    if (!ends_segment()) {
      first_ += 2 * round_;
      return;
    }
    const int next_share = first_ % round_ + kStepKeys;
    first_ = next_share < round_ ? next_share : keys_;
  }

  __device__ int width() const { return op_.queries.cols; }
  __device__ static int value_offset() { return 0; }
  __device__ float scale() const { return op_.scale * kLog2E; }

  __device__ const Bf16* key(int i) const {
    const int key = first_ + i / kStepKeys * round_ + i % kStepKeys;
    return key < keys_ ? op_.cells[MlaKeys(op_, row_).cell(key)].data : nullptr;
  }

  __device__ int2 seen(int which) const {
    const int left = keys_ - min(own_line(which) / op_.heads(), rows_before_) - first_;
    return {0, left > round_ ? kStepKeys + left - round_ : min(left, kStepKeys)};
  }

  __device__ void load_queries(Lines<kTileKeys, kKeyWidth> to) const {
    constexpr int kPieces = kKeyWidth / 8;
    constexpr int kAtOnce = 6;  // pieces in flight
    // Each lane calls item_of() for two lines, and the warp shares the results by shuffles.
    const int items[] = {item_of(lane()), item_of(kWarp + lane())};
    if (const int item = group_thread() < kWarp ? items[0] : items[1];
        group_thread() < kTileLines && item >= 0)
      prefetch_flat(op_.queries.row<float>(item), width() * static_cast<int>(sizeof(float)));
#pragma unroll 1
    for (int first = group_thread(); first < kTileLines * kPieces; first += kAtOnce * kGroup) {
      float4 fours[kAtOnce][2] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int line = (first + i * kGroup) / kPieces;
        const int col = (first + i * kGroup) % kPieces * 8;
        const int item =
            __shfl_sync(kWholeWarp, first + i * kGroup < kWarp * kPieces ? items[0] : items[1], line);
        if (item < 0 || col >= width()) continue;
        fours[i][0] = __ldcg(reinterpret_cast<const float4*>(op_.queries.row<float>(item) + col));
        fours[i][1] = __ldcg(reinterpret_cast<const float4*>(op_.queries.row<float>(item) + col + 4));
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
      const int item = item_of(own_line(which));
      if (item < 0) continue;
      if (op_.log_sums != nullptr && first == 0 && lane() % 4 == 0)
        op_.log_sums[item] = mix.softmax[which].log_sum();
      Bf16* out = op_.out.row<Bf16>(item);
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
  HOST_DEVICE static int head_tiles(const Args& op) { return ceil_div(op.heads(), int{kTileLines}); }

  // A line's row of the queries and of the output, or -1. The lines of row_ come first.
  __device__ int item_of(int line) const {
    const int back = (first_head_ + line) / op_.heads();
    return back <= rows_before_ ? (first_head_ + line) % op_.heads() * op_.batch.rows.size + row_ - back : -1;
  }

  const Args& op_;
  int first_head_;
  int row_;              // the last of the job's rows, which sees all its keys
  int rows_before_ = 0;  // each has one key less than the next
  int keys_ = 0;
  int round_ = 0;  // the keys from one step of a share to its next
  int first_ = 0;  // the tile's first key
};

}  // namespace
}  // namespace staged

void attend_mla_wide(Stream& stream, const MlaAttentionOp& op) { staged::launch<staged::MlaJob>(stream, op); }

}  // namespace forerun::cuda
