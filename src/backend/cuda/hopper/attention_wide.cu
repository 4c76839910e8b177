// GQA for long runs, as in prefill, where narrow tiles would be bound by the L2 cache. It is a persistent
// kernel with one producer warpgroup and two consumers. As in FlashAttention-3, the consumers take turns: one
// computes its softmax while the tensor cores work for the other.
#include "backend/cuda/far_finish.cuh"
#include "backend/cuda/hopper/attention_feed.cuh"
#include "backend/cuda/hopper/folded.cuh"
#include "backend/cuda/hopper/tensor_map.cuh"

namespace forerun::cuda {
namespace far {
namespace {

// Vision towers have heads of 72, which the cache pads to 128. Their kernel skips the zeros beyond this.
constexpr int kNarrowHead = 80;

// One consumer warp's part of a job. It multiplies the first `Used` elements of each head.
template <int Width, bool Spread, int Used>
class Consumer {
 public:
  // `step` counts the block's KV tiles.
  __device__ Consumer(const AttentionArgs& args, Room<Width>& room, const Job& job, int warp, unsigned& step)
      : args_(args), room_(room), job_(job), warp_(warp), step_(step) {}

  // `index` counts the block's jobs.
  __device__ void run(unsigned index) {
    room_.queries.await_full(index);
    if constexpr (kQueriesInRegisters) {
#pragma unroll
      for (int step = 0; step < Used / 16; ++step) load_query(step, queries_[step]);
      room_.queries.release(index);
    }
    // Heads of 256 leave no shared memory for the fold. The block's part of the scratch stays in the L2
    // cache.
    float4* folds = kQueriesInRegisters ? room_.folded : args_.folds + blockIdx.x * kFoldQuads<Width>;
    Folded<Used> folded(folds + (threadIdx.x - kThreads));
    attend_far([&](int segment, bool is_last) {
      segment_.end_segment();
      if constexpr (Spread) {
        segment_.store(args_, {line(0), line(1)}, segment);
      } else {
        is_last ? folded.finish(segment_) : folded.add(segment_);
      }
    });
    if (!Spread && args_.finishes) attend_near();
    if constexpr (!kQueriesInRegisters) room_.queries.release(index);
    if constexpr (!Spread) {
      const Line lines[] = {line(0), line(1)};
      args_.finishes ? write_results(args_, lines, segment_)
                     : store_part<Width>(args_, lines, 0, 0, segment_);
    }
  }

 private:
  using Tile = typename Room<Width>::Tile;
  using Scores = float[kTileKeys / 8][4];  // for one step of the online softmax
  using Weights = std::uint32_t[kTileKeys / 16][4];
  static constexpr bool kQueriesInRegisters = !Room<Width>::kIsWidest;
  static constexpr int kKeys = Room<Width>::kKeys;
  static constexpr int kSteps = kKeys / kTileKeys;
  // The elements of the near values whose sums fit in registers.
  static constexpr int kNearWidth = kQueriesInRegisters ? Used : 64;

  __device__ Line line(int which) const { return job_.line(warp_ * 16 + which * 8 + lane() / 4); }
  __device__ auto& value_sums() { return reinterpret_cast<float (&)[Used / 2]>(segment_.values); }

  // The A operand of 16 elements of the warp's queries.
  __device__ void load_query(int step, std::uint32_t (&a)[4]) const {
    const uint4 words =
        load_operands(room_.query_lines().at(warp_ * 16 + lane() % 16, 2 * step + lane() / 16));
    a[0] = words.x, a[1] = words.y, a[2] = words.z, a[3] = words.w;
  }

  __device__ void start_scores(float (&sums)[kKeys / 2]) const {
    const std::uint64_t a = describe_operand(room_.query_lines().at(warp_ / 4 * kTileLines, 0));
    const std::uint64_t b = describe_operand(room_.tile(0, step_).base);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Used / 16; ++i) {
      if constexpr (kQueriesInRegisters) {
        wgmma_from_registers<0>(sums, queries_[i], b + Tile{}.at(0, 2 * i) / 16, i > 0);
      } else {
        wgmma(OfBf16{}, sums, a + typename Room<Width>::Queries{}.at(0, 2 * i) / 16,
              b + Tile{}.at(0, 2 * i) / 16, i > 0);
      }
    }
    wgmma_commit();
  }

  // Adds the values of the tile's keys from `first` on.
  __device__ void start_values(const Weights& weights, int first, bool keep) {
    const std::uint64_t b = describe_operand(room_.tile(1, step_).base, Tile::kHalfBytes);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16)
      wgmma_from_registers<1>(value_sums(), weights[key / 16], b + Tile{}.at(first + key, 0) / 16,
                              keep || key > 0);
    wgmma_commit();
  }

  // One step of the online softmax. Returns each line's factor for the values so far.
  __device__ float2 weigh(float (&scores)[kKeys / 2], int step, Weights& weights) {
    Scores& own = reinterpret_cast<Scores*>(scores)[step];
    const auto all = [](int) { return true; };
    const float2 factors{weigh_line<0, Top::kZeroIfNear>(segment_.softmax[0], own, args_.scale, all),
                         weigh_line<1, Top::kZeroIfNear>(segment_.softmax[1], own, args_.scale, all)};
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) pack_weights(own, key, weights[key / 16]);
    return factors;
  }

  // The fast path of weigh() for a whole tile. It skips the row maximum, and assumes that the top stays, or
  // becomes 0 in a new segment. The sums of the weights show whether weigh() would have chosen that top. If
  // not, it changes no softmax, and returns false.
  __device__ bool weigh_under_same_top(const float (&scores)[kKeys / 2], Weights (&weights)[kSteps]) {
    constexpr float kLargestSum = 1ULL << (kTopSlack - 1);
    constexpr float kLeastFirstSum = kTileKeys / kLargestSum;
    Softmax(&softmax)[2] = segment_.softmax;
    const float tops[] = {origin_for(softmax[0].top), origin_for(softmax[1].top)};
    float totals[] = {softmax[0].total, softmax[1].total};
    bool holds = true;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const auto weight = [&](int j) {
        return exp2_fast(fmaf(scores[2 * i + j], args_.scale, -tops[i % 2]));
      };
      weights[i / 16][i / 4 % 4][i % 4] = pack_pair(weight(0), weight(1));
      totals[i % 2] += sum_of_pair(weights[i / 16][i / 4 % 4][i % 4]);
      if (i / 2 + 1 == kTileKeys / 8)
        holds = holds & ((softmax[i % 2].top != -INFINITY) | (totals[i % 2] >= kLeastFirstSum));
    }
    holds =
        holds & (totals[0] - softmax[0].total <= kLargestSum) & (totals[1] - softmax[1].total <= kLargestSum);
    if (!__all_sync(kWholeWarp, holds)) return false;
    softmax[0] = {tops[0], totals[0]};
    softmax[1] = {tops[1], totals[1]};
    return true;
  }

  __device__ static bool shrinks(float2 factors) {
    return __any_sync(kWholeWarp, factors.x != 1 || factors.y != 1);
  }
  __device__ void rescale(float2 factors) {
#pragma unroll
    for (int i = 0; i < Used / 2; ++i) value_sums()[i] *= i % 4 < 2 ? factors.x : factors.y;
  }

  __device__ void await_turn() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp_ / 4), "n"(2 * kThreads) : "memory");
  }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - warp_ / 4), "n"(2 * kThreads) : "memory");
  }

  // Calls end_segment(index, is_last) whenever segment_ is complete. A turn is one tile's values and the next
  // one's scores.
  __device__ void attend_far(auto end_segment) {
    Walk<kKeys> walk(uniform(job_.far_begin), uniform(job_.far_end), args_);
    if (!walk.goes_on()) return;
    const auto range_of = [](const Line& own) { return int2{own.begin, own.row < 0 ? INT_MAX : own.end}; };
    const int2 ranges[] = {range_of(line(0)), range_of(line(1))};
    const int first_whole = __reduce_max_sync(kWholeWarp, max(ranges[0].x, ranges[1].x));
    const int last_whole = __reduce_min_sync(kWholeWarp, min(ranges[0].y, ranges[1].y)) - kKeys;
    float scores[kKeys / 2] = {};
    pin(scores);
    pin(value_sums());
    int segment = -1;  // whose values are being summed
    await_turn();
    do {
      room_.tiles[0].await_full(step_);
      start_scores(scores);
      pass_turn();
      wgmma_wait<0>();
      pin(scores);
      pin(value_sums());
      room_.tiles[0].release_after_wgmma(step_);
      if (segment >= 0) room_.tiles[1].release_after_wgmma(step_ - 1);
      const bool keeps = walk.segment == segment;
      if (!keeps && segment >= 0) {
        end_segment(segment, false);
        segment_.softmax[0] = segment_.softmax[1] = {};
      }
      segment = walk.segment;
      if (walk.key < first_whole || walk.key > last_whole) {
        mask_scores(scores, {{ranges[0].x - walk.key, ranges[0].y - walk.key},
                             {ranges[1].x - walk.key, ranges[1].y - walk.key}});
      }
      Weights weights[kSteps];
      float2 factors{1, 1};  // for the values so far, before the tile's second step
      // All warps of a warpgroup must wait for their wgmmas at the same places, so they rescale together.
      unsigned& rescaled_step = room_.rescaled_steps[warp_ / 4][step_ % 2];
      if (!weigh_under_same_top(scores, weights)) {
        const float2 first = weigh(scores, 0, weights[0]);
        if constexpr (kSteps > 1) factors = weigh(scores, 1, weights[1]);
        if (keeps && shrinks(first)) rescale(first);
        if (kSteps > 1 && shrinks(factors) && lane() == 0) atomicExch(&rescaled_step, step_ + 1);
      }
      walk.advance();
      room_.tiles[1].await_full(step_);
      pin(scores);
      pin(value_sums());
      await_turn();
      const bool shrinks_again = kSteps > 1 && rescaled_step == step_ + 1;
      start_values(weights[0], 0, keeps);
      if constexpr (kSteps > 1) {
        if (uniform(shrinks_again ? 1 : 0) != 0) {
          wgmma_wait<0>();
          pin(value_sums());
          rescale(factors);
          pin(value_sums());
        }
        start_values(weights[1], kTileKeys, true);
      }
      ++step_;
    } while (walk.goes_on());
    pass_turn();
    wgmma_wait<0>();
    pin(value_sums());
    room_.tiles[1].release_after_wgmma(step_ - 1);
    end_segment(segment, true);
  }

  // Folds the near keys into segment_, which holds the far keys' result. Each row has other keys, so the warp
  // takes its rows one by one with mma.sync. The other rows' lines get weights of zero, which change no bit
  // of their sums.
  __device__ void attend_near() {
    const int stride = job_.near_stride();
    const int first_line = job_.first_near_line();
    const int in_tile = job_.rows_in_near_tile(kKeys);
    const Line lines[] = {line(0), line(1)};
    const int rows[] = {job_.near_row(lines[0].row - job_.first_row),
                        job_.near_row(lines[1].row - job_.first_row)};
    for (int first = 0; first < job_.rows; first += in_tile, ++step_) {
      const int begin = job_.near_row(max(first, int{job_.places[warp_ * 16].x}));
      const int end =
          job_.near_row(min(min(first + in_tile, job_.rows) - 1, int{job_.places[warp_ * 16 + 15].x})) + 1;
      float scores[2][4] = {};
      room_.tiles[0].await_full(step_);
#pragma unroll 2
      for (int row = begin; row < end; ++row) {
        float sums[2][4] = {};
#pragma unroll
        for (int step = 0; step < Used / 16; ++step) {
          auto& a = queries_[kQueriesInRegisters ? step : 0];
          if constexpr (!kQueriesInRegisters) load_query(step, a);
          const uint4 b = room_.tile(0, step_).as_keys(first_line + (row - first) * stride, step * 16);
          mma(sums[0], a, b.x, b.y);
          mma(sums[1], a, b.z, b.w);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (rows[i % 4 / 2] == row) scores[i / 4][i % 4] = sums[i / 4][i % 4];
        }
      }
      room_.tiles[0].release(step_);
      const auto seen_by = [&](int which) {
        const int from = rows[which] >= begin && rows[which] < end ? lines[which].first_near : kNearKeys;
        return [from](int key) { return key >= from; };
      };
      Softmax near[2];
      weigh_line<0>(near[0], scores, args_.scale, seen_by(0));
      weigh_line<1>(near[1], scores, args_.scale, seen_by(1));
#pragma unroll
      for (Softmax& state : near) state.total = warp_sum<4>(state.total);
      std::uint32_t weights[4];
      pack_weights(scores, 0, weights);
      const Fold folds[] = {{segment_.softmax[0], near[0]}, {segment_.softmax[1], near[1]}};
      room_.tiles[1].await_full(step_);
#pragma unroll
      for (int part = 0; part < Used; part += kNearWidth) {
        float values[kNearWidth / 8][4] = {};
#pragma unroll 1
        for (int row = begin; row < end; ++row) {
          const auto of_row = [&](int i) { return rows[i % 2] == row ? weights[i] : 0; };
          const std::uint32_t a[] = {of_row(0), of_row(1), of_row(2), of_row(3)};
#pragma unroll
          for (int element = 0; element < kNearWidth; element += 16) {
            const uint4 b =
                room_.tile(1, step_).as_values(first_line + (row - first) * stride, part + element);
            mma(values[element / 8], a, b.x, b.y);
            mma(values[element / 8 + 1], a, b.z, b.w);
          }
        }
#pragma unroll
        for (int i = 0; i < kNearWidth / 2; ++i) {
          float& value = segment_.values[part / 8 + i / 4][i % 4];
          value = folds[i % 4 / 2](value, values[i / 4][i % 4]);
        }
      }
      room_.tiles[1].release(step_);
    }
  }

  const AttentionArgs& args_;
  Room<Width>& room_;
  const Job& job_;
  int warp_;
  unsigned& step_;
  std::uint32_t queries_[kQueriesInRegisters ? Used / 16 : 1][4];
  Partial<Used> segment_;
};

// The grid is (block, 1, worker).
template <int Width, bool Spread, int Used = Width>
__global__ void __launch_bounds__(3 * kThreads, 1)
    wide_attention_kernel(const __grid_constant__ WideArgs args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& room = *reinterpret_cast<Room<Width>*>(memory);
  let_next_kernel_start();
  if (threadIdx.x == 0 || threadIdx.x == kWarp) room.tiles[threadIdx.x / kWarp].init(kConsumerWarps);
  if (threadIdx.x == 2 * kWarp)
    room.queries.init(kConsumerWarps), prefetch_map(&args.cache), prefetch_map(&args.queries);
  if (threadIdx.x == 3 * kWarp) room.job.init(kConsumerWarps + 3), room.far_fetched().init(1);
  if (threadIdx.x / kWarp == 4) room.clear(args.attention.cache.heads.group());
  publish_barriers();
  __syncthreads();

  if (const int warp = uniform_warp() - kThreads / kWarp; warp < 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    Producer<Width, Spread>(args, room).run(warp + kThreads / kWarp);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if (warp >= 4) asm volatile("bar.arrive 1, %0;" ::"n"(2 * kThreads) : "memory");  // the first turn
    unsigned step = 0;
    room.for_each_job([&](const Job& job, unsigned index) {
      Consumer<Width, Spread, Used>(args.attention, room, job, warp, step).run(index);
    });
  }
}

template <int Width>
void launch_wide(Stream& stream, const AttentionArgs& attention) {
  const Matrix queries = attention.queries;
  const Heads heads = attention.cache.heads;
  const bool is_narrow = Width == kMaxTiledHeadDim && heads.head_dim <= kNarrowHead && attention.finishes;
  // The cache's size is not known here, and only the block tables say what is read. What lies beyond a line's
  // columns arrives as zeros.
  const WideArgs args{
      describe_lines({attention.cache.data, INT_MAX, is_narrow ? kNarrowHead : Width, Width}, sizeof(Bf16),
                     kBlockTokens),
      describe_heads({queries.data, attention.batch.rows.size, heads.queries * Width, queries.stride}, Width,
                     heads.group(), kWideLines / heads.group()),
      attention, row_tiles(attention, kWideLines), stream.counters()};
  const int jobs = args.row_tiles * heads.kv;
  const Launch shape{
      .grid = dim3(attention.spread ? jobs : lesser(jobs, stream.multiprocessors()), 1, attention.workers),
      .threads = 3 * kThreads,
      .shared_bytes = sizeof(Room<Width>)};
  if (is_narrow)
    return stream.launch<wide_attention_kernel<kMaxTiledHeadDim, false, kNarrowHead>>(shape, args);
  attention.spread ? stream.launch<wide_attention_kernel<Width, true>>(shape, args)
                   : stream.launch<wide_attention_kernel<Width, false>>(shape, args);
}

}  // namespace
}  // namespace far

void attend_wide(Stream& stream, const AttentionArgs& args) {
  with_cache_shape(args.cache.heads, [&]<int Width, bool> { far::launch_wide<Width>(stream, args); });
}

}  // namespace forerun::cuda
