// A matmul of few rows computes the RMSNorm of its inputs itself, which saves a kernel. Each block of a
// cluster reads its own segment of the rows, and the blocks exchange their sums of squares.
#pragma once

#include "backend/cuda/hoisting.cuh"
#include "backend/cuda/hopper/ring.cuh"
#include "backend/cuda/rms_norm.cuh"

namespace forerun::cuda::tiled {

__device__ inline void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(kConsumers) : "memory"); }

// The norm's shared memory. The block's whole segment must fit the ring.
template <class S>
struct alignas(16) OwnNorm {
  static constexpr bool kIsPossible = S::kRows <= kMaxNormedRows && S::kWarps == kTileWarps &&
                                      S::kLora == Lora::kNone && !S::kHasScales && !S::kRoutes;
  static constexpr int kTeams = greater(kConsumers / kChunkLanes / S::kRows, 1);  // of eight lanes, for a row
  static constexpr int kOwn = 2;                                                  // chunks of a team
  static constexpr int kChunks = kTeams * kOwn;

  float squares[S::kRows][kMaxSegments * kChunks + kChunkLanes];  // padded against bank conflicts
  std::uint64_t arrived_word;

  static bool can_take(int tiles) { return kIsPossible && tiles * S::kBoxes <= kChunks; }

  __device__ Barrier arrived() const { return {shared_address(&arrived_word)}; }

  // All consumers call it in place of wait_for_earlier_kernels(), and it calls started() after that wait. It
  // fills the inputs of the ring's first stages, and one cluster also writes them to the norm's output.
  __device__ void run(const Args& args, RowSpan rows, Ring<S, false> ring, int begin, int end, auto started) {
    const RmsNormOp& op = args.product.norm;
    const int team = static_cast<int>(threadIdx.x / kChunkLanes);
    const int piece = static_cast<int>(threadIdx.x % kChunkLanes);
    const int row = team / kTeams;
    const int chunks = rows.first + row < rows.end ? (end - begin) * S::kBoxes : 0;
    const auto own_chunk = [&](int i) { return i * kTeams + team % kTeams; };
    const auto chunk_of = [&](int i) { return begin * S::kBoxes + own_chunk(i); };
    const auto col_of = [&](int i) { return chunk_of(i) * kChunkCols + 8 * piece; };
    const auto cols_of = [&](int i) { return own_chunk(i) < chunks ? op.in.cols : 0; };
    if (threadIdx.x == 0) {
      const int all_chunks =
          min(rows.end - rows.first, S::kRows) * args.product.weights.depth_tiles * S::kBoxes;
      arrived().arrive_expecting(all_chunks * static_cast<int>(sizeof(float)));
    }
    Octet scales[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) scales[i] = Octet::of(op.norm.scale, col_of(i), cols_of(i));
    const float* in = hoisted(op.in.row<float>(rows.first + row));
    const bool has_work = __any_sync(kWholeWarp, chunks > 0);
    wait_for_earlier_kernels();
    uint4 pairs[kOwn];
    Octet x[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) x[i] = Octet::of(in, col_of(i), cols_of(i));
    started();
    if (has_work) {
      const float sums[] = {x[0].chunk_squares(), x[1].chunk_squares()};
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (own_chunk(i) < chunks && piece < args.segments)
          send_to_block(piece, shared_address(&squares[row][chunk_of(i)]), sums[i], arrived());
      }
      arrived().wait(0);
      const float factor = inverse_rms_of(squares[row], op.in.cols, op.norm.epsilon);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        pairs[i] = x[i].normed(factor, scales[i], op.in.cols - col_of(i)).in_bf16();
        ring.stage = own_chunk(i) / S::kBoxes;
        const std::uint32_t line =
            ring.inputs() + own_chunk(i) % S::kBoxes * ring.box_bytes() + row * kLineBytes;
        if (own_chunk(i) < chunks) store_shared(line + (piece ^ row % 8) * 16, pairs[i]);
      }
      if constexpr (!S::kIsWidened) fence_async_proxy();  // for wgmma
    }
    sync_consumers();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (blockIdx.z == 0 && col_of(i) < cols_of(i))
        *reinterpret_cast<uint4*>(op.out.row<Bf16>(rows.first + row) + col_of(i)) = pairs[i];
    }
  }
};

}  // namespace forerun::cuda::tiled
