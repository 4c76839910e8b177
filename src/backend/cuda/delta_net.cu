// The kernels before and after the delta rule. A warp takes one head.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/teams.cuh"

namespace forerun::cuda {
namespace {

constexpr int kHeadWarps = 8;
constexpr int kHeadThreads = kHeadWarps * kWarp;

__device__ float silu(float x) { return x * sigmoid_fast(x); }

// The convolution of one head. A lane has `Own` of its channels.
template <int Taps, int Own>
class HeadConvolution {
 public:
  using Inputs = float[Own];

  __device__ HeadConvolution(const CausalConvOp& op, int index) : op_(op), head_(op.head(index)) {
    const DeltaShape& shape = op.pass.cache.shape;
#pragma unroll
    for (int back = 0; back < Taps; ++back)
      load(back < shape.taps ? op.filters + back * shape.channels() : nullptr, filters_[back]);
    load(op.biases, biases_);
  }

  __device__ void run_row(int row) const {
    const Batch& batch = op_.pass.batch;
    if (batch.rows[row].run < 0) return;
    const SequenceRows run = batch.runs[batch.rows[row].run];
    const auto [mixed, raw] = op_.pass.targets(run, row);
    const float* tokens[Taps];
    op_.pass.list_tokens(run, row, tokens);
    wait_for_earlier_kernels();
    Inputs inputs[Taps];
#pragma unroll
    for (int back = 0; back < Taps; ++back) load(tokens[back], inputs[back]);
    finish(inputs, mixed);
#pragma unroll
    for (int i = 0; i < Own; ++i) {
      if (raw != nullptr && channel(i) < head_.width) raw[head_.raw + channel(i)] = inputs[0][i];
    }
  }

  // The fast path, for `Rows` prefill rows whose Taps - 1 predecessors are in this batch. Each input is
  // loaded once.
  template <int Rows>
  __device__ void run_rows(int first) const {
    wait_for_earlier_kernels();
    Inputs inputs[Rows + Taps - 1];  // newest first
#pragma unroll
    for (int i = 0; i < Rows + Taps - 1; ++i)
      load(op_.pass.raw.template row<float>(first + Rows - 1 - i), inputs[i]);
#pragma unroll
    for (int i = 0; i < Rows; ++i)
      finish(inputs + i, op_.pass.mixed.template row<float>(first + Rows - 1 - i));
  }

 private:
  __device__ static int channel(int i) { return i * kWarp + lane(); }

  __device__ void load(const float* row, Inputs& to) const {
#pragma unroll
    for (int i = 0; i < Own; ++i)
      to[i] = row != nullptr && channel(i) < head_.width ? row[head_.raw + channel(i)] : 0;
  }

  __device__ void finish(const Inputs* newest_first, float* mixed) const {
    float sums[Own];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < Own; ++i) {
      sums[i] = biases_[i];
#pragma unroll
      for (int back = 0; back < Taps; ++back)
        sums[i] = fmaf(filters_[back][i], newest_first[back][i], sums[i]);
      sums[i] = silu(sums[i]);
      squares = fmaf(sums[i], sums[i], squares);
    }
    const float scale = head_.squares_gain == 0 ? 1 : rsqrtf(head_.squared_length(warp_sum(squares)));
    auto* out = reinterpret_cast<std::uint16_t*>(mixed + head_.mixed);
#pragma unroll
    for (int i = 0; i < Own; ++i) {
      if (channel(i) < head_.width)
        out[channel(i)] = static_cast<std::uint16_t>(pack_pair(sums[i] * scale, 0));
    }
  }

  const CausalConvOp& op_;
  CausalConvOp::Head head_;
  Inputs filters_[Taps];
  Inputs biases_;
};

// A warp takes `Rows` rows of one head. The decays and rates count as one more head.
template <int Taps, int Own, int Rows>
__global__ void __launch_bounds__(kHeadThreads) causal_conv_kernel(const __grid_constant__ CausalConvOp op) {
  let_next_kernel_start();
  const Batch& batch = op.pass.batch;
  const int item = static_cast<int>(blockIdx.x) * kHeadWarps + uniform_warp();
  const int head = item % (op.heads() + 1);
  const int first = item / (op.heads() + 1) * Rows;
  const int end = min(first + Rows, batch.rows.size);
  // One block must wait, even if row 0 is padding.
  if (blockIdx.x == 0 && threadIdx.x / kWarp == 0 && batch.rows[0].run < 0) wait_for_earlier_kernels();
  if (first >= end) return;
  if (WarpTeam team; head == op.heads()) {
    for (int row = first; row < end; ++row) {
      if (const int run = batch.rows[row].run; run >= 0)
        op.find_factors(team, row, op.pass.targets(batch.runs[run], row).mixed);
    }
    return;
  }
  const HeadConvolution<Taps, Own> conv(op, head);
  if (const int index = batch.rows[first].run; Rows > 1 && index >= 0) {
    const SequenceRows run = batch.runs[index];
    if (run.is_prefill && first - run.first_row >= Taps - 1 && first + Rows <= run.first_row + run.rows)
      return conv.template run_rows<Rows>(first);
  }
#pragma unroll 1
  for (int row = first; row < end; ++row) conv.run_row(row);
}

template <int Own>
__device__ void gated_norm(const GatedRmsNormOp& op, int item) {
  const int row = item / op.heads();
  const int head = item % op.heads();
  const auto load = [&](const float* from, float (&to)[Own]) {
#pragma unroll
    for (int i = 0; i < Own; ++i) to[i] = i * kWarp + lane() < op.width ? from[i * kWarp + lane()] : 0;
  };
  float scale[Own];
  float values[Own];
  float gates[Own];
  load(op.scale, scale);
  wait_for_earlier_kernels();
  load(op.scanned.row<float>(row) + head * op.stride, values);
  load(op.gates.row<float>(row) + op.first_gate + head * op.width, gates);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < Own; ++i) squares = fmaf(values[i], values[i], squares);
  const float factor = rsqrtf(warp_sum(squares) / static_cast<float>(op.width) + op.epsilon);
  auto* out = op.out.row<std::uint16_t>(row) + head * op.width;
#pragma unroll
  for (int i = 0; i < Own; ++i) {
    const float gate = op.is_sigmoid ? sigmoid_fast(gates[i]) : silu(gates[i]);
    const std::uint32_t result = pack_pair(values[i] * factor * scale[i] * gate, 0);
    if (i * kWarp + lane() < op.width) out[i * kWarp + lane()] = static_cast<std::uint16_t>(result);
  }
}

struct FinishArgs {
  FinishDeltaRuleOp op;
  unsigned saving_blocks;  // they come first
};

template <int Own>
__global__ void __launch_bounds__(kHeadThreads)
    finish_delta_rule_kernel(const __grid_constant__ FinishArgs args) {
  __shared__ BlockTeam<kHeadThreads>::Shared shared;
  let_next_kernel_start();
  if (BlockTeam<kHeadThreads> team{shared}; blockIdx.x < args.saving_blocks)
    return args.op.save(team, static_cast<int>(blockIdx.x));
  const int item = static_cast<int>(blockIdx.x - args.saving_blocks) * kHeadWarps + uniform_warp();
  if (item < args.op.norm.items()) gated_norm<Own>(args.op.norm, item);
}

}  // namespace

void run(Stream& stream, const CausalConvOp& op) {
  const int rows = op.pass.batch.rows.size;
  const auto launch = [&]<int Taps, int Own, int Rows> {
    const int warps = ceil_div(rows, Rows) * (op.heads() + 1);
    stream.launch<causal_conv_kernel<Taps, Own, Rows>>({dim3(ceil_div(warps, kHeadWarps)), kHeadThreads}, op);
  };
  // Published models have 4 taps and heads of 128.
  if (op.pass.cache.shape.taps > 4 || op.pass.cache.shape.value_width > 4 * kWarp)
    return launch.operator()<kMaxTaps, kMaxDeltaValueDim / kWarp, 1>();
  rows > 256 ? launch.operator()<4, 4, 8>() : launch.operator()<4, 4, 1>();
}

void run(Stream& stream, const FinishDeltaRuleOp& op) {
  const FinishArgs args{op, static_cast<unsigned>(op.save.items())};
  const Launch shape{dim3(args.saving_blocks + ceil_div(op.norm.items(), kHeadWarps)), kHeadThreads};
  op.norm.width <= 4 * kWarp
      ? stream.launch<finish_delta_rule_kernel<4>>(shape, args)
      : stream.launch<finish_delta_rule_kernel<kMaxDeltaValueDim / kWarp>>(shape, args);
}

}  // namespace forerun::cuda
