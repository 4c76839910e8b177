#pragma once

#include <type_traits>

#include "backend/cpu/simd/kv_product.h"

namespace forerun::cpu {

// The GQA kernel: flash attention over segments of keys that are fixed by position. A score is computed
// within one SIMD lane and stored at its key's position, and every later sum goes by position. So neither the
// other queries of a tile nor the cells in which a tree's keys lie change a bit.
template <class Isa, bool InBytes>
class Attention : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  using Product = KvProduct<Isa, InBytes>;
  using Factor = std::conditional_t<S::kAttendsInBf16, std::uint16_t, float>;
  static constexpr int kBlockKeys = kLinePairs;
  static constexpr int kSegmentBlocks = kSegmentKeys / kBlockKeys;
  static constexpr int kLineBytes = Product::kLineBytes;
  static constexpr int kScoreStride = kSegmentKeys + kBlockKeys;

 public:
  static void run(const AttentionTask& task) {
    Attention attention(task);
    const int tiles = (task.count + Product::kQueries - 1) / Product::kQueries;
    const Range all = attention.reach_of({0, task.count}).any;
    for (int key = all.begin / kSegmentKeys * kSegmentKeys; key < all.end; key += kSegmentKeys) {
      attention.prefetch_end_ = all.end;
      for (int tile = 0; tile < tiles; ++tile) {
        attention.add_segment({task.count * tile / tiles, task.count * (tile + 1) / tiles}, key);
        attention.prefetch_end_ = 0;  // the first tile brings the keys into the CPU cache for the others
      }
    }
    for (int q = 0; q < task.count; ++q) attention.finish(q);
  }

 private:
  struct Range {
    int begin;
    int end;
  };

  // A key is *in place* if it is in the cell that the block table gives its position.
  struct Reach {
    Range any;         // spans the keys that any of some queries sees
    Range shared;      // the keys that all of them see, in place
    int in_place_end;  // from here on, none of them sees a key in place
  };

  explicit Attention(const AttentionTask& task) : task_(task) {
    for (int q = 0; q < task.count; ++q) {
      const AttentionQuery& query = task.queries[q];
      __builtin_memcpy(factors_of(q), query.elements, task.stride * sizeof(Factor));
      __builtin_memset(sums_of(q), 0, task.sum_stride * sizeof(float));
      tops_[q] = -__FLT_MAX__;
      totals_[q] = Floats{};
    }
    for_each_row({0, task.count}, [&](Range row) {
      const AttentionQuery& query = task.queries[row.begin];
      int key = S::max(query.position + 1 - kNearCells, 0);
      while (key <= query.position && cell_of(query, key) == cell_in_place(key)) ++key;
      for (int q = row.begin; q < row.end; ++q) in_place_ends_[q] = key;
    });
  }

  Factor* factors_of(int q) const { return static_cast<Factor*>(task_.packed_queries) + q * task_.stride; }
  float* sums_of(int q) const { return task_.sums + q * task_.sum_stride; }
  int cell_in_place(int key) const { return task_.blocks[key / kBlockKeys] * kBlockKeys + key % kBlockKeys; }
  int cell_of(const AttentionQuery& query, int key) const {
    const int near = key - query.position + kNearCells - 1;
    return near >= 0 ? query.near_cells[near] : cell_in_place(key);
  }
  const char* keys_of(int block) const { return task_.keys + block * task_.block_bytes; }
  const char* values_of(int block) const { return keys_of(block) + task_.tile_bytes; }
  const float* scales_of(const char* tile) const {
    return reinterpret_cast<const float*>(tile + task_.tile_bytes) - kBlockKeys;
  }

  Reach reach_of(Range queries) const {
    Reach reach{{__INT_MAX__, 0}, {0, __INT_MAX__}, 0};
    for (int q = queries.begin; q < queries.end; ++q) {
      const AttentionQuery& query = task_.queries[q];
      reach = {{S::min(reach.any.begin, query.first_key), S::max(reach.any.end, query.position + 1)},
               {S::max(reach.shared.begin, query.first_key), S::min(reach.shared.end, in_place_ends_[q])},
               S::max(reach.in_place_end, in_place_ends_[q])};
    }
    return reach;
  }

  // Calls visit(queries) for the heads of each row.
  void for_each_row(Range tile, auto visit) const {
    for (int q = tile.begin, end = q; q < tile.end; q = end) {
      while (end < tile.end && task_.queries[end].near_cells == task_.queries[q].near_cells) ++end;
      visit(Range{q, end});
    }
  }

  void add_segment(Range tile, int segment) {
    const Reach reach = reach_of(tile);
    first_query_ = tile.begin;
    keys_ = {S::max(segment, reach.any.begin / kBlockKeys * kBlockKeys),
             S::min(segment + kSegmentKeys, reach.any.end)};
    if (keys_.begin >= keys_.end) return;
    // The tile mixes the shared values together, from a block's start to a pair's end. Each row mixes the
    // rest.
    const int first_block = (reach.shared.begin + kBlockKeys - 1) / kBlockKeys * kBlockKeys;
    const int begin = S::min(S::max(keys_.begin, first_block), keys_.end);
    const int end = S::max(begin, S::min(keys_.end, reach.shared.end) / 2 * 2);

    for (int key = keys_.begin; key < S::min(keys_.end, reach.in_place_end);
         key += kProductLines * kBlockKeys) {
      const int last = (S::min(keys_.end, reach.in_place_end) - 1) / kBlockKeys;
      int blocks[kProductLines];
      for (int i = 0; i < kProductLines; ++i) blocks[i] = task_.blocks[S::min(key / kBlockKeys + i, last)];
      score(tile, blocks, S::min(last + 1 - key / kBlockKeys, kProductLines),
            scores_[0] + (key - keys_.begin));
    }
    if (reach.shared.end < keys_.end) for_each_row(tile, [&](Range row) { score_moved_keys(row); });
    for (int q = tile.begin; q < tile.end; ++q) update_top(q);
    for (int q = tile.begin; q < tile.end; ++q) weigh(q);
    if (keys_.begin < begin) for_each_row(tile, [&](Range row) { mix_gathered(row, {keys_.begin, begin}); });
    if (begin < end) mix_in_place(tile, {begin, end});
    if (end < keys_.end) for_each_row(tile, [&](Range row) { mix_gathered(row, {end, keys_.end}); });
  }

  void score(Range queries, const int (&blocks)[kProductLines], int count, float* out) const {
    const char* values = task_.keys + task_.tile_bytes;
    typename Product::Operands op{.queries = queries.end - queries.begin,
                                  .factors = factors_of(queries.begin),
                                  .factor_stride = task_.stride,
                                  .tiles = &task_.keys,
                                  .ahead = prefetch_end_ > 0 ? &values : nullptr,
                                  .steps = task_.stride / 2,
                                  .tile_steps = task_.stride / 2,
                                  .step_bytes = kLineBytes,
                                  .sums = out,
                                  .sum_stride = kScoreStride,
                                  .lines = count};
    for (int i = 0; i < kProductLines; ++i) op.offsets[i] = blocks[i] * task_.block_bytes;
    Product::multiply(op);
    for (int q = 0; InBytes && q < op.queries; ++q, out += kScoreStride) {
      for (int key = 0; key < count * kBlockKeys; key += S::kLanes) {
        const float* scales = scales_of(keys_of(blocks[key / kBlockKeys])) + key % kBlockKeys;
        S::store(out + key, S::floats(out + key) * S::floats(scales));
      }
    }
  }

  // Scores the ancestors of a tree node that are not in place.
  void score_moved_keys(Range row) {
    const AttentionQuery& query = task_.queries[row.begin];
    float block_scores[Product::kQueries][kScoreStride];
    int scored = -1;
    for (int key = S::max(keys_.begin, in_place_ends_[row.begin]); key < end_of(query); ++key) {
      const int cell = cell_of(query, key);
      if (const int block = cell / kBlockKeys; block != scored)
        score(row, {scored = block, block, block, block}, 1, block_scores[0]);
      for (int q = row.begin; q < row.end; ++q)
        scores_[q - first_query_][key - keys_.begin] = block_scores[q - row.begin][cell % kBlockKeys];
    }
  }

  int end_of(const AttentionQuery& query) const { return S::min(keys_.end, query.position + 1); }

  // exp2(x * factor) for x <= 0, as precise as a weight is stored: within 1e-4 for bf16, and 2e-7 for fp32.
  [[gnu::always_inline]] static Floats exp2(Floats x, Floats factor) {
    constexpr float kRounder = 0x1.8p23F + 127;  // adding it leaves a biased exponent in the low bits
    const Floats shifted = Isa::fma(x, factor, S::all(kRounder));
    const Floats rest = Isa::fma(x, factor, kRounder - shifted);
    const auto polynomial = [&](float highest, auto... lower) {
      Floats sum = S::all(highest);
      return ((sum = Isa::fma(sum, rest, S::all(lower))), ...);
    };
    const Floats fraction = S::kAttendsInBf16 ? polynomial(0.0550089309F, 0.242210969F, 0.693282928F, 1.0F)
                                              : polynomial(0.00132647272F, 0.00967151281F, 0.0555073374F,
                                                           0.240222421F, 0.693146978F, 1.0F);
    const Floats power = S::as_floats(__builtin_bit_cast(typename S::Words, shifted) << 23);
    // Weights below 2^-64 add nothing, and their products could be denormal, which is slow.
    return shifted < kRounder - 64 ? Floats{} : fraction * power;
  }

  // The online softmax's first step: masks a query's scores, and rescales its sums if its top score rises.
  void update_top(int q) {
    const AttentionQuery& query = task_.queries[q];
    const int count = end_of(query) - keys_.begin;
    if (count <= 0) return;
    float* scores = scores_[q - first_query_];
    for (int i = 0; i < S::min(query.first_key - keys_.begin, count); ++i) scores[i] = -S::kInfinity;
    S::store(scores + count, S::all(-S::kInfinity));
    Floats tops = S::all(tops_[q]);
    for (int i = 0; i < count; i += S::kLanes) tops = S::max(tops, S::floats(scores + i));
    const float top = S::max_of(tops);
    if (top == tops_[q]) return;
    const Floats correction = S::exp(S::all((tops_[q] - top) * task_.scale));
    for (float* sums = sums_of(q); sums < sums_of(q) + task_.stride; sums += S::kLanes)
      S::store(sums, S::floats(sums) * correction);
    totals_[q] *= correction;
    tops_[q] = top;
  }

  // Turns a query's scores into unnormalised weights.
  void weigh(int q) {
    const int count = end_of(task_.queries[q]) - keys_.begin;
    const float* scores = scores_[q - first_query_];
    Factor* out = weights_[q - first_query_];
    float value_scales[kScoreStride];
    if constexpr (InBytes) list_value_scales(q, value_scales);
    const Floats top = S::all(tops_[q]);
    const Floats factor = S::all(task_.scale * 1.44269504F);
    Floats totals = totals_[q];
#pragma GCC unroll 2
    for (int i = 0; i < count; i += S::kLanes) {
      Floats weights = exp2(S::floats(scores + i) - top, factor);
      totals += weights;
      // A masked key's cell may hold anything.
      if constexpr (InBytes) weights = weights == 0 ? Floats{} : weights * S::floats(value_scales + i);
      if constexpr (S::kAttendsInBf16) {
        S::store_activations(out, i, weights);
      } else {
        S::store(out + i, weights);
      }
    }
    totals_[q] = totals;
  }

  void list_value_scales(int q, float* scales) const {
    const AttentionQuery& query = task_.queries[q];
    for (int key = keys_.begin; key < S::min(keys_.end, in_place_ends_[q]); key += kBlockKeys)
      __builtin_memcpy(scales + (key - keys_.begin), scales_of(values_of(task_.blocks[key / kBlockKeys])),
                       kBlockKeys * sizeof(float));
    for (int key = S::max(keys_.begin, in_place_ends_[q]); key < end_of(query); ++key) {
      const int cell = cell_of(query, key);
      scales[key - keys_.begin] = scales_of(values_of(cell / kBlockKeys))[cell % kBlockKeys];
    }
  }

  int pair_bytes() const { return task_.stride / kLinePairs * kLineBytes; }  // the values of two keys

  // Adds the weighted values of `keys` to the queries' sums. keys.begin must be even.
  void mix(Range queries, Range keys, const char* const* tiles, const char* const* ahead,
           int tile_pairs) const {
    typename Product::Operands op{
        .queries = queries.end - queries.begin,
        .factors = weights_[queries.begin - first_query_] + (keys.begin - keys_.begin),
        .factor_stride = kScoreStride,
        .tiles = tiles,
        .ahead = ahead,
        .steps = (keys.end - keys.begin + 1) / 2,
        .tile_steps = tile_pairs,
        .step_bytes = pair_bytes(),
        .sum_stride = task_.sum_stride,
        .adds = true};
    const int lines = task_.stride / kLinePairs;
    for (int line = 0; line < lines; line += kProductLines) {
      for (int i = 0; i < kProductLines; ++i) op.offsets[i] = S::min(line + i, lines - 1) * kLineBytes;
      op.sums = sums_of(queries.begin) + line * kLinePairs;
      op.lines = S::min(lines - line, kProductLines);
      Product::multiply(op);
    }
  }

  // Also prefetches the next segment's keys, since the hardware cannot follow a block table.
  void mix_in_place(Range tile, Range keys) const {
    const char* tiles[kSegmentBlocks];
    const char* ahead[kSegmentBlocks];
    for (int i = 0, key = keys.begin; key < keys.end; ++i, key += kBlockKeys) {
      tiles[i] = values_of(task_.blocks[key / kBlockKeys]);
      const int next = key + kSegmentKeys;
      ahead[i] = next < prefetch_end_ ? keys_of(task_.blocks[next / kBlockKeys]) : nullptr;
    }
    mix(tile, keys, tiles, ahead, kBlockKeys / 2);
  }

  // Gathers a row's values in the order of their positions, and mixes them. Masked keys get
  // zeros, since even a weight of 0 would let another request's NaN through.
  void mix_gathered(Range row, Range keys) const {
    using Pairs = std::conditional_t<InBytes, typename Isa::Halves, typename Isa::Words>;
    constexpr int kBits = InBytes ? 8 : 16;
    const AttentionQuery& query = task_.queries[row.begin];
    const int begin = keys.begin;
    const int end = S::min(keys.end, query.position + 1);
    if (begin >= end) return;
    char* const gathered = static_cast<char*>(task_.gathered_values);
    __builtin_memset(gathered, 0, (end - begin + 1) / 2 * pair_bytes());
    for (int key = S::max(begin, query.first_key); key < end; ++key) {
      const int cell = cell_of(query, key);
      const char* from = values_of(cell / kBlockKeys) + cell % kBlockKeys / 2 * pair_bytes();
      char* to = gathered + (key - begin) / 2 * pair_bytes();
      for (int at = 0, bytes = pair_bytes(); at < bytes; at += sizeof(Pairs)) {
        const Pairs half = S::template load<Pairs>(from + at) << (1 - cell % 2) * kBits >> kBits;
        const Pairs both = S::template load<Pairs>(to + at) | half << key % 2 * kBits;
        __builtin_memcpy(to + at, &both, sizeof both);
      }
    }
    mix(row, {begin, end}, &gathered, nullptr, kSegmentKeys / 2);
  }

  void finish(int q) const {
    const AttentionQuery& query = task_.queries[q];
    const float total = S::sum_of(totals_[q]) + S::exp(S::all(query.sink - tops_[q] * task_.scale))[0];
    if (query.log_sum != nullptr) *query.log_sum = tops_[q] * task_.scale + __builtin_logf(total);
    float* sums = sums_of(q);
    for (int i = 0; i < task_.stride; i += S::kLanes)
      S::store_activations(sums, i, S::floats(sums + i) / total);
    __builtin_memcpy(query.out, sums, task_.width * S::kActivationBytes);
  }

  // By query: the softmax's state, and the first key that is not in place or not visible.
  Floats totals_[kTaskQueries];
  float tops_[kTaskQueries];
  int in_place_ends_[kTaskQueries];

  // The current tile of queries, and its part of the current segment.
  alignas(64) float scores_[Product::kQueries][kScoreStride];
  alignas(64) Factor weights_[Product::kQueries][kScoreStride];
  int first_query_ = 0;
  Range keys_{};
  int prefetch_end_ = 0;

  const AttentionTask task_;
};

}  // namespace forerun::cpu
