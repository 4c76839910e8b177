#pragma once

#include "ops/operands.h"
#include "state/batch.h"

// Writes to the KV cache, in the tile layout that kernels.h describes.
namespace forerun::cpu {

// RopeAndStoreKvOp for one row and one KV head, with the query heads that share it.
void rope_and_store_kv(const float* projected, const float* rotation, const Rotary& rotary, KvLayer cache,
                       int kv_head, int cell, float* queries);

void copy_cell(KvLayer cache, int from, int to);

}  // namespace forerun::cpu
