#pragma once

#include "backend/cpu/kernels.h"
#include "ops/layer/attention.h"

// Writes to the KV cache, in the tile layout that kernels.h describes.
namespace forerun::cpu {

// Runs some items of the op. An item is a row and a KV head, with the query heads that share it.
void rope_and_store_kv(const RopeAndStoreKvOp& op, const Kernels& kernels, int begin, int end);

void copy_cell(KvLayer cache, int from, int to);

}  // namespace forerun::cpu
