#pragma once

#include "ops/layer/attention.h"

// Writes to the KV cache, in the tile layout that kernels.h describes.
namespace forerun::cpu {

// RopeAndStoreKvOp for one row and one KV head, with the query heads that share it.
void rope_and_store_kv(const RopeAndStoreKvOp& op, int row, int kv_head);

void copy_cell(KvLayer cache, int from, int to);

}  // namespace forerun::cpu
