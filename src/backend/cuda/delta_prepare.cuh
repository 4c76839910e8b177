// The helper warps of delta_rule.cu. They fetch chunks, and compute all that does not depend on the state.
// The updates are then U = T (V - g K S), where T is the inverse of a triangular matrix times the rates.
#pragma once

#include "backend/cuda/attention.cuh"
#include "backend/cuda/kv_tile.cuh"

namespace forerun::cuda::delta {

constexpr int kStateWarps = 2;
constexpr int kKeySteps = kMaxDeltaKeyDim / 16;
static_assert(kDeltaChunk == 16 && kStripCols == 16 * kStateWarps);

using ChunkLines = Lines<kDeltaChunk, kMaxDeltaKeyDim>;

// A thread has these four columns of an mma's two accumulators.
__device__ inline int own_token(int i) { return i / 2 * 8 + lane() % 4 * 2 + i % 2; }

struct ChunkPlan {
  float* targets[2];  // for the state after this chunk, or null
  bool exists;
  bool restarts;
  bool folds;
};

// One chunk in shared memory. Missing tokens and elements are zeros. Rows are padded to start in different
// banks.
struct alignas(128) Stage {
  unsigned char keys[ChunkLines::kBytes];
  unsigned char queries[ChunkLines::kBytes];
  std::uint32_t values[kDeltaChunk][kStripCols / 2 + 4];  // pairs of bf16
  float2 factors[kDeltaChunk];
  int rows[kDeltaChunk];
  uint4 inverse[kDeltaChunk][5];  // T transposed: each row rounded to bf16, and then its rounding errors
  uint4 query_weights[kWarp];     // (g_i / g_j)(q_i . k_j), as B operands
  float4 decays[4];               // g_i, for each thread's own tokens
  float4 to_end[4];               // g_last / g_i
  ChunkPlan plan;
};

// A helper has two stages, and fills them with every `helpers`-th chunk.
struct HelperRoom {
  Stage stages[2];
  alignas(16) float key_weights[kDeltaChunk][kDeltaChunk + 4];  // [j][i]: -rate_i (g_i / g_j)(k_i . k_j)
};

// A named barrier between a helper and the state warps. Each stage has one for being ready, and one for being
// free.
struct Handover {
  static constexpr int kThreads = (kStateWarps + 1) * kWarp;
  int id;

  __device__ static Handover ready(int helper, int stage) { return {4 * helper + stage}; }
  __device__ static Handover free(int helper, int stage) { return {4 * helper + 2 + stage}; }
  __device__ void give() const { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory"); }
  __device__ void take() const { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory"); }
};

// Fetches a helper's chunks. Two lanes take each token.
class ChunkFeed {
 public:
  __device__ ChunkFeed(const Recurrence& pass, DeltaWalk& walk, int head, int col)
      : pass_(pass),
        walk_(walk),
        key_(pass.cache.shape.key_at(pass.cache.shape.key_head_of(head))),
        value_(pass.cache.shape.value_at(head) + col / 2),
        factors_(pass.cache.shape.factors_at(head)) {}

  __device__ void advance(int chunks) {
    if (alike_ >= greater(chunks, 1)) {
      alike_ -= chunks;
      walk_.advance(chunks);
      token_ = {token_.mixed + chunks * kDeltaChunk * pass_.mixed.stride, token_.row + chunks * kDeltaChunk};
      return;
    }
    for (; chunks > 0 && walk_.goes_on(); --chunks) walk_.advance();
    plan_.exists = walk_.goes_on();
    if (!plan_.exists) return;
    plan_ = {{walk_.slot_state(), walk_.snapshot_state()}, true, walk_.restarts(), walk_.folds()};
    has_token_ = lane() / 2 < walk_.count();
    token_ = walk_.token(has_token_ ? lane() / 2 : 0);
    if (!has_token_) token_.row = -1;
    alike_ = walk_.chunks_alike();
  }

  // Returns whether the chunk exists.
  __device__ bool fetch(Stage& stage) const {
    const DeltaShape& shape = pass_.cache.shape;
    const int line = lane() / 2;
    const int half = lane() % 2;
    if (lane() == 0) stage.plan = plan_;
    if (plan_.exists) {
      if (half == 0) stage.rows[line] = token_.row;
      const float* key = token_.mixed + key_ + 4 * half;
      const float* query = token_.row >= 0 ? key + shape.query_at(0) : key;
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        const bool is_inside = 16 * step < shape.key_stride();
        const std::uint32_t to = ChunkLines{shared_address(stage.keys)}.at(line, 2 * step + half);
        copy_async(to, key + 8 * step, is_inside && has_token_);
        copy_async(to + ChunkLines::kBytes, query + 8 * step, is_inside && token_.row >= 0);
      }
#pragma unroll
      for (int word = 4 * half, i = 0; i < 2; ++i, word += 8)
        copy_async(shared_address(stage.values[line] + word), token_.mixed + value_ + word, has_token_);
      copy_word_async(shared_address(&stage.factors[line]) + 4 * half, token_.mixed + factors_ + half,
                      has_token_);
    }
    commit_copies();
    return plan_.exists;
  }

 private:
  const Recurrence& pass_;
  DeltaWalk& walk_;
  int key_;  // this and the next two are offsets in a token's mixed inputs
  int value_;
  int factors_;
  ChunkPlan plan_{};
  DeltaWalk::Token token_{};
  bool has_token_ = false;
  int alike_ = 0;  // DeltaWalk::chunks_alike()
};

// The base-2 log of g_i, in lanes i and 16 + i.
__device__ inline float sum_log_decays(const Stage& stage) {
  float log = stage.factors[lane() % kDeltaChunk].x * kLog2E;
#pragma unroll
  for (int distance = 1; distance < kDeltaChunk; distance *= 2) {
    const float before = __shfl_up_sync(kWholeWarp, log, distance, kDeltaChunk);
    if (lane() % kDeltaChunk >= distance) log += before;
  }
  return log;
}

// Forward substitution in fp32. Lanes j and 16 + j compute column j of T. It is stored as a bf16 high part
// and a bf16 residual, because its entries cancel when keys are similar.
__device__ inline void invert(const HelperRoom& room, Stage& stage) {
  const int column = lane() % kDeltaChunk;
  const float rate = stage.factors[column].y;
  float t[kDeltaChunk];
#pragma unroll
  for (int i = 0; i < kDeltaChunk; ++i) t[i] = i == column ? rate : 0;
#pragma unroll
  for (int j = 0; j < kDeltaChunk - 1; ++j) {
#pragma unroll
    for (int first = (j + 1) / 4 * 4; first < kDeltaChunk; first += 4) {
      const float4 four = *reinterpret_cast<const float4*>(&room.key_weights[j][first]);
      const float weights[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = first; i < first + 4; ++i) t[i] = i > j ? fmaf(weights[i - first], t[j], t[i]) : t[i];
    }
  }
  const auto pair = [&](int i) {
    const std::uint32_t high = lane() < kDeltaChunk ? 0 : pack_pair(t[i], t[i + 1]);
    return pack_pair(t[i] - first_of(high), t[i + 1] - second_of(high));
  };
#pragma unroll
  for (int i = 0; i < kDeltaChunk; i += 8)
    stage.inverse[column][lane() / kDeltaChunk * 2 + i / 8] = {pair(i), pair(i + 2), pair(i + 4),
                                                               pair(i + 6)};
}

// Fills in the rest of a stage whose inputs have arrived.
__device__ inline void prepare(HelperRoom& room, Stage& stage, bool erases) {
  const ChunkLines keys{shared_address(stage.keys)};
  const ChunkLines queries{shared_address(stage.queries)};
  const float log = sum_log_decays(stage);
  float key_dots[2][4] = {};
  float query_dots[2][4] = {};
#pragma unroll
  for (int step = 0; step < kKeySteps; ++step) {
    const uint4 b = keys.as_keys(0, 16 * step);
    const uint4 k = load_operands(keys.at(lane() % 16, 2 * step + lane() / 16));
    const uint4 q = load_operands(queries.at(lane() % 16, 2 * step + lane() / 16));
    mma(key_dots[0], {k.x, k.y, k.z, k.w}, b.x, b.y);
    mma(key_dots[1], {k.x, k.y, k.z, k.w}, b.z, b.w);
    mma(query_dots[0], {q.x, q.y, q.z, q.w}, b.x, b.y);
    mma(query_dots[1], {q.x, q.y, q.z, q.w}, b.z, b.w);
  }
  const float last_log = __shfl_sync(kWholeWarp, log, kDeltaChunk - 1);
  const float row_logs[] = {__shfl_sync(kWholeWarp, log, lane() / 4),
                            __shfl_sync(kWholeWarp, log, lane() / 4 + 8)};
  float logs[4];
#pragma unroll
  for (int own = 0; own < 4; ++own) {
    logs[own] = __shfl_sync(kWholeWarp, log, own_token(own));
    const float rate = erases ? stage.factors[own_token(own)].y : 0;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      // The key weights are read only above the diagonal, and the query weights are zero there.
      const bool is_above = own_token(own) > lane() / 4 + 8 * which;
      const float between = row_logs[which] - logs[own];
      const float decay = exp2_fast(is_above ? -between : between);
      key_dots[own / 2][2 * which + own % 2] *= -rate * decay;
      float& dot = query_dots[own / 2][2 * which + own % 2];
      dot = is_above ? 0 : dot * decay;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    *reinterpret_cast<float2*>(&room.key_weights[lane() / 4 + i % 2 * 8][own_token(i / 2 * 2)]) = {
        key_dots[i / 2][i % 2 * 2], key_dots[i / 2][i % 2 * 2 + 1]};
  }
  __syncwarp();
  std::uint32_t words[4];
  pack_weights(query_dots, 0, words);
  stage.query_weights[lane()] = {words[0], words[2], words[1], words[3]};
  const auto power = [&](int own) { return exp2_fast(lane() < 4 ? logs[own] : last_log - logs[own]); };
  const float4 powers{power(0), power(1), power(2), power(3)};
  if (lane() < 8) (lane() < 4 ? stage.decays : stage.to_end)[lane() % 4] = powers;
  invert(room, stage);
}

// A helper's whole work.
__device__ inline void help(ChunkFeed feed, HelperRoom& room, int helper, int helpers, bool erases) {
  feed.advance(helper);
  wait_for_earlier_kernels();
  int index = 0;
  for (bool exists = feed.fetch(room.stages[0]); exists; ++index) {
    feed.advance(helpers);
    if (index > 0) Handover::free(helper, (index + 1) % 2).take();
    exists = feed.fetch(room.stages[(index + 1) % 2]);
    await_copies<1>();
    __syncwarp();
    prepare(room, room.stages[index % 2], erases);
    Handover::ready(helper, index % 2).give();
  }
  Handover::ready(helper, index % 2).give();
}

}  // namespace forerun::cuda::delta
