#include "backend/cpu/attention_runner.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/element.h"

namespace forerun::cpu {
namespace {

int sum_stride(Heads heads) { return round_up(heads.stride, kProductLines * kLinePairs); }

// A thread's scratch memory has a task's sums, its packed queries and a segment of gathered values.
int scratch_floats(Heads heads) { return (2 * kTaskQueries + kSegmentKeys / 2) * sum_stride(heads); }

}  // namespace

std::size_t AttentionRunner::scratch_bytes(Heads heads) const {
  return sizeof(float) * pool_.size() * scratch_floats(heads);
}

void AttentionRunner::attend(const AttentionOp& op) {
  plan(op);
  const auto parts = static_cast<int>(parts_.size());
  // Items go by KV head, so a thread's consecutive items find their keys in its CPU cache.
  pool_.for_each(op.cache.heads.kv * parts,
                 [&](int item, int thread) { run(op, parts_[item % parts], item / parts, thread); });
}

// Large tasks read the KV cache less often, and small ones spread better over the threads.
void AttentionRunner::plan(const AttentionOp& op) {
  const Heads heads = op.cache.heads;
  const DeviceSpan<Row> rows = op.batch.rows;
  const int least = heads.kv * op.batch.runs.size >= pool_.size() ? 24 : 4;
  const int most = std::clamp(rows.size * heads.queries / (4 * pool_.size()), least, kTaskQueries);
  parts_.clear();
  for (int row = 0, end = 0; row < rows.size; row = end) {
    while (end < rows.size && rows[end].run == rows[row].run) ++end;
    const int count = rows[row].run < 0 ? 0 : (end - row) * heads.group();
    for (int part = 0, parts = ceil_div(count, most), first = 0; part < parts; ++part) {
      parts_.push_back({row * heads.group() + first, (count - first) / (parts - part)});
      first += parts_.back().count;
    }
  }
}

void AttentionRunner::run(const AttentionOp& op, Queries queries, int kv_head, int thread) const {
  const Heads heads = op.cache.heads;
  AttentionQuery listed[kTaskQueries];
  for (int i = 0; i < queries.count; ++i) {
    const int row = (queries.first + i) / heads.group();
    const int head = kv_head * heads.group() + (queries.first + i) % heads.group();
    listed[i] = {.elements = element(op.queries, row, head * heads.stride),
                 .out = element(op.out, row, head * heads.head_dim),
                 .near_cells = op.batch.near_cells[row].data,
                 .first_key = op.cache.first_key(op.batch.rows[row].window_end()),
                 .position = op.batch.rows[row].position,
                 .sink = op.cache.sinks != nullptr ? op.cache.sinks[head] : -INFINITY,
                 .log_sum = op.log_sums != nullptr ? op.log_sums + head * op.batch.rows.size + row : nullptr};
  }
  const int slot = op.batch.runs[op.batch.rows[queries.first / heads.group()].run].slot;
  float* scratch = static_cast<float*>(op.space.scratch) + std::int64_t{thread} * scratch_floats(heads);
  kernels_.attend({.queries = listed,
                   .count = queries.count,
                   .width = heads.head_dim,
                   .stride = heads.stride,
                   .scale = 1 / std::sqrt(static_cast<float>(heads.head_dim)),
                   .keys = reinterpret_cast<const char*>(op.cache.keys(0, kv_head)),
                   .is_int8 = heads.is_int8,
                   .tile_bytes = 2 * op.cache.tile_size(),
                   .block_bytes = 2 * op.cache.block_size(),
                   .blocks = op.batch.blocks[slot].data,
                   .sums = scratch,
                   .sum_stride = sum_stride(heads),
                   .packed_queries = scratch + kTaskQueries * sum_stride(heads),
                   .gathered_values = scratch + 2 * kTaskQueries * sum_stride(heads)});
}

}  // namespace forerun::cpu
