#include "backend/cpu/kv_tiles.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "backend/cpu/element.h"

namespace forerun::cpu {
namespace {

static_assert(kLinePairs == kBlockTokens && kNearCells == kNearKeys);

// One token's key or value in a tile, in bf16 or int8.
template <bool IsKey>
struct Entry {
  KvLayer cache;
  Bf16* tile;
  int token;

  Entry(KvLayer layer, int head, int cell)
      : cache(layer),
        tile(IsKey ? layer.keys(cell / kBlockTokens, head) : layer.values(cell / kBlockTokens, head)),
        token(cell % kBlockTokens) {}

  int place(unsigned element) const {
    if (IsKey) return static_cast<int>(element / 2 * kSpan + element % 2) + token * 2;
    return static_cast<int>(element * 2) + token / 2 * 2 * cache.heads.stride + token % 2;
  }

  // Runs `task` and stores its result. task.out is scratch memory for one head in fp32.
  void store(const Kernels& kernels, RopeTask task) const {
    task.as_floats = cache.heads.is_int8;
    kernels.rope(task);
    if (!cache.heads.is_int8) return put(static_cast<const Bf16*>(task.out), tile, std::identity());
    const std::span values(static_cast<const float*>(task.out), task.width);
    const KvScale rounding(std::abs(std::ranges::max(values, {}, [](float x) { return std::abs(x); })));
    cache.scales(tile)[token] = rounding.scale;
    put(values.data(), KvLayer::codes(tile), [rounding](float x) { return rounding.code(x); });
  }

  void put(const auto* from, auto* to, auto convert) const {
    to += place(0);
    for (int i = 0, end = cache.heads.head_dim; i < end; i += 2, to += IsKey ? kSpan : 4) {
      to[0] = convert(from[i]);
      to[IsKey ? 1 : 2] = convert(from[i + 1]);
    }
  }

  void copy_to(const Entry& other) const {
    constexpr int kTogether = IsKey ? 2 : 1;
    for (int i = 0; i < cache.heads.stride; i += kTogether) {
      if (cache.heads.is_int8) {
        std::copy_n(KvLayer::codes(tile) + place(i), kTogether, KvLayer::codes(other.tile) + other.place(i));
      } else {
        std::copy_n(tile + place(i), kTogether, other.tile + other.place(i));
      }
    }
    if (cache.heads.is_int8) cache.scales(other.tile)[other.token] = cache.scales(tile)[token];
  }
};
using KeyEntry = Entry<true>;
using ValueEntry = Entry<false>;

}  // namespace

void rope_and_store_kv(const RopeAndStoreKvOp& op, const Kernels& kernels, int begin, int end) {
  const Heads heads = op.cache.heads;
  const int parts = std::max(heads.kv, 1);
  std::vector<float> room(heads.head_dim);
  for (int item = begin; item < end; ++item) {
    const int row = item / parts;
    const int kv_head = item % parts;
    if (op.batch.rows[row].run < 0) continue;
    const float* rotation = op.rotary.rotations.row<float>(row);
    const auto task = [&](int head, Norm norm, const float* turn, void* out) {
      return RopeTask{op.projected.row<float>(row) + head * heads.head_dim,
                      heads.head_dim,
                      norm.scale,
                      norm.epsilon,
                      turn,
                      out,
                      op.queries.type == DType::kF32};
    };
    for (int head = kv_head * heads.queries / parts; head < (kv_head + 1) * heads.queries / parts; ++head)
      kernels.rope(task(head, op.rotary.query_norm, rotation, element(op.queries, row, head * heads.stride)));
    if (heads.kv == 0) continue;
    const int cell = op.batch.rows[row].cell;
    const int key = heads.queries + kv_head;
    KeyEntry(op.cache, kv_head, cell).store(kernels, task(key, op.rotary.key_norm, rotation, room.data()));
    ValueEntry(op.cache, kv_head, cell)
        .store(kernels, task(key + heads.kv, op.rotary.value_norm, nullptr, room.data()));
  }
}

void copy_cell(KvLayer cache, int from, int to) {
  for (int head = 0; head < cache.heads.kv; ++head) {
    KeyEntry(cache, head, from).copy_to({cache, head, to});
    ValueEntry(cache, head, from).copy_to({cache, head, to});
  }
}

}  // namespace forerun::cpu
