// The gated delta rule in chunks, on tensor cores. A block takes one strip of one head. Each of its two
// *state warps* keeps 16 columns of the state, transposed, in its accumulators. The chunks depend on one
// another only through these warps, so helper warps do everything else. All operands of products are rounded
// to bf16.
#include <algorithm>

#include "backend/cuda/delta_prepare.cuh"

namespace forerun::cuda {
namespace delta {
namespace {

constexpr int kMaxHelpers = 4;  // a block has 16 named barriers

// 16 columns of the state, transposed. Accumulator row m holds column m % 8 * 2 + m / 8, so a thread owns two
// adjacent columns.
class HalfStrip {
 public:
  __device__ HalfStrip(const DeltaShape& shape, int strip)
      : steps_(shape.key_stride() / 16),
        offset_((strip * kStripCols + threadIdx.x / kWarp * 16) * shape.key_stride() + lane() * 4) {}

  __device__ void load(const float* state) {
#pragma unroll
    for (int i = 0; i < 2 * kKeySteps; ++i) {
      const float4 four = state != nullptr && i < 2 * steps_
                              ? __ldcg(reinterpret_cast<const float4*>(state + offset_) + i * kWarp)
                              : float4{};
      at_[i][0] = four.x, at_[i][1] = four.y, at_[i][2] = four.z, at_[i][3] = four.w;
    }
  }

  __device__ void store(float* state) const {
#pragma unroll
    for (int i = 0; i < 2 * kKeySteps; ++i) {
      if (i < 2 * steps_)
        reinterpret_cast<float4*>(state + offset_)[i * kWarp] = {at_[i][0], at_[i][1], at_[i][2], at_[i][3]};
    }
  }

  // Writes the chunk's outputs, from `out` on in each row, and folds it into the state if `folds`. In every
  // product, the rows are columns of the state, and the columns are tokens.
  __device__ void run_chunk(const Stage& stage, bool erases, bool folds, float* out, int out_stride) {
    const ChunkLines keys{shared_address(stage.keys)};
    const ChunkLines queries{shared_address(stage.queries)};
    float sides[2][4] = {};    // k S, and then v - g k S
    float results[2][4] = {};  // q S, and then the outputs
    std::uint32_t a[4];
    const auto multiply = [&](float (&sums)[2][4], uint4 b) {
      mma(sums[0], a, b.x, b.y);
      mma(sums[1], a, b.z, b.w);
    };
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      pack_weights(at_, 16 * step, a);
      multiply(sides, keys.as_keys(0, 16 * step));
      multiply(results, queries.as_keys(0, 16 * step));
    }
    const int pair = static_cast<int>(threadIdx.x / 4);  // of the strip's columns
    const float4 four = stage.decays[lane() % 4];
    const float decays[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int own = i / 4 * 2 + i % 2;
      const std::uint32_t values = stage.values[own_token(own)][pair];
      float& side = sides[i / 4][i % 4];
      side = fmaf(erases ? -decays[own] : 0, side, i % 4 < 2 ? first_of(values) : second_of(values));
      results[i / 4][i % 4] *= decays[own];
    }
    float updates[2][4] = {};
    pack_weights(sides, 0, a);
    multiply(updates, load_transposed(shared_address(&stage.inverse[lane() % 16][lane() / 16])));
    multiply(updates, load_transposed(shared_address(&stage.inverse[lane() % 16][2 + lane() / 16])));
    pack_weights(updates, 0, a);
    multiply(results, stage.query_weights[lane()]);
    if (folds) fold(stage, updates);
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      const int row = stage.rows[own_token(own)];
      auto* to = reinterpret_cast<float2*>(out + std::int64_t{row} * out_stride) + pair;
      if (row >= 0) *to = {results[own / 2][own % 2], results[own / 2][2 + own % 2]};
    }
  }

 private:
  __device__ void fold(const Stage& stage, float (&updates)[2][4]) {
    const float decay = stage.decays[3].w;
    const float4 four = stage.to_end[lane() % 4];
    const float to_end[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) updates[i / 4][i % 4] *= to_end[i / 4 * 2 + i % 2];
    std::uint32_t a[4];
    pack_weights(updates, 0, a);
#pragma unroll
    for (int i = 0; i < 8 * kKeySteps; ++i) at_[i / 4][i % 4] *= decay;
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const uint4 b = ChunkLines{shared_address(stage.keys)}.as_values(0, 16 * step);
      mma(at_[2 * step], a, b.x, b.y);
      mma(at_[2 * step + 1], a, b.z, b.w);
    }
  }

  int steps_;
  unsigned offset_;
  float at_[2 * kKeySteps][4];
};

// The grid is (strip and sequence, worker).
template <int Helpers>
__global__ void __launch_bounds__((kStateWarps + Helpers) * kWarp, Helpers == 1 ? 4 : 2)
    delta_rule_kernel(const __grid_constant__ DeltaRuleOp op) {
  extern __shared__ HelperRoom rooms[];
  let_next_kernel_start();
  const DeltaShape& shape = op.pass.cache.shape;
  const unsigned head_strips = shape.value_stride() / kStripCols;
  const unsigned strips = shape.value_heads * head_strips;
  const auto strip = static_cast<int>(blockIdx.x % strips);
  DeltaWalk walk(op.pass, static_cast<int>(blockIdx.x / strips), static_cast<int>(blockIdx.y),
                 static_cast<int>(gridDim.y));
  if (!walk.goes_on()) {
    if (blockIdx.x + blockIdx.y == 0) wait_for_earlier_kernels();
    return;
  }
  if (const int helper = uniform_warp() - kStateWarps; helper >= 0) {
    const ChunkFeed feed(op.pass, walk, static_cast<int>(strip / head_strips),
                         static_cast<int>(strip % head_strips) * kStripCols);
    return help(feed, rooms[helper], Helpers > 1 ? helper : 0, Helpers, !shape.is_mamba);
  }
  const float* first_state = walk.first_state();
  HalfStrip state(shape, strip);
  state.load(first_state);
  for (unsigned index = 0;; ++index) {
    const auto helper = static_cast<int>(index % Helpers);
    const auto turn = static_cast<int>(index / Helpers % 2);
    Handover::ready(helper, turn).take();
    const Stage& stage = rooms[helper].stages[turn];
    const ChunkPlan plan = stage.plan;
    if (!plan.exists) return;
    if (plan.restarts) state.load(first_state);
    state.run_chunk(stage, !shape.is_mamba, plan.folds, op.out.row<float>(0) + strip * kStripCols,
                    op.out.stride);
    Handover::free(helper, turn).give();
    if (plan.targets[0] != nullptr) state.store(plan.targets[0]);
    if (plan.targets[1] != nullptr) state.store(plan.targets[1]);
  }
}

template <int Helpers>
void launch(Stream& stream, const DeltaRuleOp& op, dim3 grid) {
  stream.launch<delta_rule_kernel<Helpers>>({.grid = grid,
                                             .threads = (kStateWarps + Helpers) * kWarp,
                                             .shared_bytes = Helpers * sizeof(HelperRoom)},
                                            op);
}

}  // namespace
}  // namespace delta

void run(Stream& stream, const DeltaRuleOp& op) {
  const Batch& batch = op.pass.batch;
  const DeltaShape& shape = op.pass.cache.shape;
  const int blocks = op.sequences() * shape.value_heads * shape.value_stride() / kStripCols;
  if (op.pass.is_commit()) return delta::launch<1>(stream, op, dim3(blocks));
  const int rows = batch.rows.size / batch.runs.size;  // of a run, on average
  const int places = 2 * stream.multiprocessors();     // for blocks with all helpers
  // A large batch of short runs mostly reads states, so it needs many small blocks in flight. One helper each
  // will do, unless a prompt has more than about 16 chunks to prepare.
  if (batch.prefill_rows <= 256 && (rows <= 2 || blocks > places))
    return delta::launch<1>(stream, op, dim3(blocks));
  // Idle multiprocessors share the paths of trees.
  const int workers =
      batch.prefill_rows == batch.rows.size ? 1 : std::clamp(places / blocks, 1, rows / 8 + 1);
  delta::launch<delta::kMaxHelpers>(stream, op, dim3(blocks, workers));
}

}  // namespace forerun::cuda
