#pragma once

#include "ops/operands.h"
#include "state/kv_shard.h"

// The kernel ops of grouped-query attention (GQA) on a paged KV cache.
namespace forerun {

// Applies the head norms and RoPE, writes keys and values to each row's cell, and queries to `queries`.
// `projected` holds each row's queries, keys and values in fp32. It has no queries if cache.heads.queries is
// 0, and only queries if cache.heads.kv is 0.
struct RopeAndStoreKvOp {
  Matrix projected;
  Rotary rotary;
  KvLayer cache;
  Batch batch;
  Matrix queries;
};

// Causal attention, for prefill, decode and trees alike.
struct AttentionOp {
  Matrix queries;
  KvLayer cache;
  Batch batch;
  AttentionSpace space;
  Matrix out;
  float* log_sums = nullptr;  // if set, [head][row] gets the logarithm of the softmax's sum (LSE)
};

// After verification, copies each accepted node's KV to the index of its position.
struct MoveKvOp {
  KvCache cache;
  Batch batch;
  DeviceSpan<Outcome> outcomes;
  KvShard shard = {};
};

}  // namespace forerun
