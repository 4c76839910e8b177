#include "backend/cpu/kv_tiles.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels.h"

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
    return static_cast<int>(element / kSpan * kBlockTokens * kSpan + element % kLinePairs * 2 +
                            element % kSpan / kLinePairs) +
           token * kSpan;
  }

  // each(put) calls put(element, value) for all elements.
  void store(auto each) const {
    if (!cache.heads.is_int8) return each([*this](int i, float x) { tile[place(i)] = to_bf16(x); });
    float largest = 0;
    each([&](int, float x) { largest = std::max(largest, std::abs(x)); });
    const KvScale rounding(largest);
    cache.scales(tile)[token] = rounding.scale;
    each([*this, rounding](int i, float x) { KvLayer::codes(tile)[place(i)] = rounding.code(x); });
  }

  void copy_to(const Entry& other) const {
    constexpr int kTogether = IsKey ? 2 : kSpan;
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

// Returns a function that gives the head's elements after its norm.
auto normed_head(const float* head, int width, Norm norm) {
  const int half = width / 2;
  float factor = 1;
  if (norm.scale != nullptr) {
    float squares = 0;
    for (int i = 0; i < half; ++i) squares += head[i] * head[i] + head[half + i] * head[half + i];
    factor = 1 / std::sqrt(squares / static_cast<float>(width) + norm.epsilon);
  }
  return [=](int i) { return norm.scale == nullptr ? head[i] : head[i] * factor * norm.scale[i]; };
}

// Calls put(element, value) for a head after its norm and RoPE.
void rotate(const float* head, int width, Norm norm, const float* rotation, auto put) {
  const int half = width / 2;
  const auto at = normed_head(head, width, norm);
  for (int i = 0; i < half; ++i) {
    const float a = at(i);
    const float b = at(half + i);
    put(i, a * rotation[i] - b * rotation[half + i]);
    put(half + i, b * rotation[i] + a * rotation[half + i]);
  }
}

}  // namespace

void rope_and_store_kv(const RopeAndStoreKvOp& op, int row, int kv_head) {
  if (op.batch.rows[row].run < 0) return;
  const float* projected = op.projected.row<float>(row);
  const float* rotation = op.rotary.rotations.row<float>(row);
  const int cell = op.batch.rows[row].cell;
  const Heads heads = op.cache.heads;
  if (heads.kv > 0) {
    const float* key = projected + (heads.queries + kv_head) * heads.head_dim;
    const auto value = normed_head(key + heads.kv * heads.head_dim, heads.head_dim, op.rotary.value_norm);
    KeyEntry(op.cache, kv_head, cell).store([&](auto put) {
      rotate(key, heads.head_dim, op.rotary.key_norm, rotation, put);
    });
    ValueEntry(op.cache, kv_head, cell).store([&](auto put) {
      for (int i = 0; i < heads.head_dim; ++i) put(i, value(i));
    });
  }
  const int group = heads.kv > 0 ? heads.group() : heads.queries;
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    float* query = op.queries.row<float>(row) + head * heads.stride;
    rotate(projected + head * heads.head_dim, heads.head_dim, op.rotary.query_norm, rotation,
           [=](int i, float x) { query[i] = x; });
  }
}

void copy_cell(KvLayer cache, int from, int to) {
  for (int head = 0; head < cache.heads.kv; ++head) {
    KeyEntry(cache, head, from).copy_to({cache, head, to});
    ValueEntry(cache, head, from).copy_to({cache, head, to});
  }
}

}  // namespace forerun::cpu
