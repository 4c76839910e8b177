#include "backend/cpu/kv_tiles.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels.h"

namespace forerun::cpu {
namespace {

static_assert(kLinePairs == kBlockTokens && kNearCells == kNearKeys);

Bf16* key_of(KvLayer cache, int head, int cell) {
  return cache.keys(cell / kBlockTokens, head) + cell % kBlockTokens * 2;
}
Bf16* value_of(KvLayer cache, int head, int cell) {
  return cache.values(cell / kBlockTokens, head) + cell % kBlockTokens * kSpan;
}

int key_offset(unsigned element) { return static_cast<int>(element / 2 * kSpan + element % 2); }
int value_offset(unsigned element) {
  return static_cast<int>(element / kSpan * kBlockTokens * kSpan + element % kLinePairs * 2 +
                          element % kSpan / kLinePairs);
}

// Calls put(element, value) for a head after its norm and rotation.
template <class Put>
void rotate(const float* head, int width, Norm norm, const float* rotation, Put put) {
  const int half = width / 2;
  float factor = 1;
  if (norm.scale != nullptr) {
    float squares = 0;
    for (int i = 0; i < half; ++i) squares += head[i] * head[i] + head[half + i] * head[half + i];
    factor = 1 / std::sqrt(squares / static_cast<float>(width) + norm.epsilon);
  }
  const auto at = [&](int i) { return norm.scale == nullptr ? head[i] : head[i] * factor * norm.scale[i]; };
  for (int i = 0; i < half; ++i) {
    const float a = at(i);
    const float b = at(half + i);
    put(i, a * rotation[i] - b * rotation[half + i]);
    put(half + i, b * rotation[i] + a * rotation[half + i]);
  }
}

}  // namespace

void rotate_and_store(const float* projected, const float* rotation, const Rotary& rotary, KvLayer cache,
                      int kv_head, int cell, float* queries) {
  const Heads heads = cache.heads;
  Bf16* key = key_of(cache, kv_head, cell);
  rotate(projected + (heads.queries + kv_head) * heads.width, heads.width, rotary.key_norm, rotation,
         [=](int i, float x) { key[key_offset(i)] = to_bf16(x); });
  const float* source = projected + (heads.queries + heads.kv + kv_head) * heads.width;
  Bf16* value = value_of(cache, kv_head, cell);
  for (int i = 0; i < heads.width; ++i) value[value_offset(i)] = to_bf16(source[i]);
  for (int head = kv_head * heads.group(); head < (kv_head + 1) * heads.group(); ++head) {
    float* query = queries + head * heads.stride;
    rotate(projected + head * heads.width, heads.width, rotary.query_norm, rotation,
           [=](int i, float x) { query[i] = x; });
  }
}

void copy_cell(KvLayer cache, int from, int to) {
  for (int head = 0; head < cache.heads.kv; ++head) {
    for (int i = 0; i < cache.heads.stride; i += 2) {
      std::copy_n(key_of(cache, head, from) + key_offset(i), 2, key_of(cache, head, to) + key_offset(i));
    }
    for (int i = 0; i < cache.heads.stride; i += kSpan) {
      std::copy_n(value_of(cache, head, from) + value_offset(i), kSpan,
                  value_of(cache, head, to) + value_offset(i));
    }
  }
}

}  // namespace forerun::cpu
