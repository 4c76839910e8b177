// The gated delta rule. A block keeps one strip of the state in its registers, and four lanes share a column.
// Prefill also takes one token at a time, so it is much slower than a matmul of as many FLOPs.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"

namespace forerun::cuda {
namespace {

constexpr int kColumnLanes = 4;
constexpr int kWarpCols = kWarp / kColumnLanes;  // so a warp reads whole sectors of the state
constexpr int kScanThreads = kStripCols * kColumnLanes;
constexpr int kOwnRows = kMaxDeltaKeyDim / kColumnLanes;
constexpr int kMaxQueued = 32;

// One token's inputs and outputs in shared memory, padded with zeros for a narrower head.
struct alignas(16) QueuedStep {
  float query[kMaxDeltaKeyDim];
  float key[kMaxDeltaKeyDim];
  float value[kStripCols];
  float outputs[kColumnLanes][kStripCols];  // partial sums, added up later for all steps at once
  float factors[2];
  DeltaStep sources;
  bool restarts;
};

// A step takes less time than a trip to memory. So steps are queued, which needs only the batch, and then
// their inputs are fetched together.
class ColumnStrip {
 public:
  __device__ ColumnStrip(int rows, DeviceSpan<QueuedStep> queue) : rows_(rows), queue_(queue) {}

  __device__ void start_from(const float* state) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      start_[i] = state != nullptr && row(i) < rows_ ? state[row(i) * kStripCols + col()] : 0;
    restart();
  }
  __device__ void restart() { restarts_ = true; }

  __device__ void step(const DeltaStep& token) {
    steps(0, 1, [&](int) { return token; });
  }

  __device__ void steps(int first, int end, auto step_of) {
    while (first < end) {
      if (queued_ == queue_.size) catch_up();
      const int count = min(end - first, queue_.size - queued_);
      if (const auto own = static_cast<int>(threadIdx.x); own < count) {
        queue_[queued_ + own].sources = step_of(first + own);
        queue_[queued_ + own].restarts = restarts_ && own == 0;
      }
      first += count;
      queued_ += count;
      restarts_ = false;
    }
  }

  __device__ void store(float* to) {
    catch_up();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (row(i) < rows_) to[row(i) * kStripCols + col()] = at_[i];
    }
  }

  __device__ void catch_up() {
    __syncthreads();
    wait_for_earlier_kernels();
    for (int i = static_cast<int>(threadIdx.x / kWarp); i < queued_; i += kScanThreads / kWarp)
      fetch(queue_[i]);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    for (int i = 0; i < queued_; ++i) take(queue_[i]);
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x / kWarp); i < queued_; i += kScanThreads / kWarp)
      write(queue_[i]);
    __syncthreads();
    queued_ = 0;
  }

 private:
  using Own = float[kOwnRows];

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarp); }
  __device__ static int col() {
    return static_cast<int>(threadIdx.x / kWarp) * kWarpCols + lane() % kWarpCols;
  }
  __device__ static int row(int i) { return (i / 4 * kColumnLanes + lane() / kWarpCols) * 4 + i % 4; }

  // Called by one warp.
  __device__ static void fetch(QueuedStep& step) {
    const DeltaStep from = step.sources;
    const auto copy = [](float* to, const float* values, int i, int count) {
      copy_word_async(shared_address(to + i), i < count ? values + i : values, i < count);
    };
#pragma unroll
    for (int first = 0; first < kMaxDeltaKeyDim; first += kWarp) {
      copy(step.key, from.key, first + lane(), from.key_width);
      if (from.out != nullptr) copy(step.query, from.query, first + lane(), from.key_width);
    }
    copy(step.value, from.value, lane(), from.cols);
    if (lane() < 2) copy(step.factors, from.factors, lane(), 2);
  }

  __device__ static void write(const QueuedStep& step) {
    const auto part = [&](int i) { return step.outputs[i][lane()]; };
    if (step.sources.out != nullptr && lane() < step.sources.cols)
      step.sources.out[lane()] = part(0) + part(1) + (part(2) + part(3));
  }

  __device__ static void read(const float* from, Own& to) {
#pragma unroll
    for (int i = 0; i < kOwnRows; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(from + row(i));
      to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
  }

  // This lane's part of the dot product with its column.
  __device__ float dot(const Own& with) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) sums[i % 4] = fmaf(at_[i], with[i], sums[i % 4]);
    return sums[0] + sums[1] + (sums[2] + sums[3]);
  }

  __device__ void take(QueuedStep& token) {
    const bool has_output = token.sources.out != nullptr;
    const float decay = token.factors[0];
    Own inputs;
    read(token.key, inputs);
    if (token.restarts) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) at_[i] = start_[i];
    }
    float recalled = dot(inputs);
    recalled += __shfl_xor_sync(kWholeWarp, recalled, kWarpCols);
    recalled += __shfl_xor_sync(kWholeWarp, recalled, 2 * kWarpCols);
    const float delta = (token.value[col()] - recalled * decay) * token.factors[1];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) at_[i] = fmaf(inputs[i], delta, at_[i] * decay);
    if (!has_output) return;
    read(token.query, inputs);
    token.outputs[lane() / kWarpCols][col()] = dot(inputs);
  }

  int rows_;
  DeviceSpan<QueuedStep> queue_;
  int queued_ = 0;
  bool restarts_ = false;
  Own start_;
  Own at_;
};

struct StripArgs {
  DeltaRuleOp op;
  int queue_size;
};

__global__ void __launch_bounds__(kScanThreads, 2) delta_rule_kernel(const __grid_constant__ StripArgs args) {
  extern __shared__ QueuedStep queue[];
  let_next_kernel_start();
  ColumnStrip strip(args.op.pass.cache.shape.key_width, {queue, args.queue_size});
  Scan<ColumnStrip>(args.op, static_cast<int>(blockIdx.x), strip)();
  strip.catch_up();
}

}  // namespace

void run(Stream& stream, const DeltaRuleOp& op) {
  const Batch& batch = op.pass.batch;
  const int queue_size = batch.rows.size <= batch.runs.size && !batch.ancestry.is_drafters ? 1 : kMaxQueued;
  stream.launch<delta_rule_kernel>({.grid = dim3(op.strips()),
                                    .threads = kScanThreads,
                                    .shared_bytes = queue_size * static_cast<int>(sizeof(QueuedStep))},
                                   StripArgs{op, queue_size});
}

}  // namespace forerun::cuda
