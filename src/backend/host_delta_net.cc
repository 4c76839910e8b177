#include "backend/host_delta_net.h"

#include <algorithm>

namespace forerun {

void convolve_heads(const CausalConvOp& op, int begin, int end, float (*convolve)(const Convolution&)) {
  const Batch& batch = op.pass.batch;
  for (int row = begin / op.heads(); row * op.heads() < end; ++row) {
    if (batch.rows[row].run < 0) continue;
    const SequenceRows run = batch.runs[batch.rows[row].run];
    const auto [mixed, raw] = op.pass.targets(run, row);
    Convolution conv{.filters = op.filters, .biases = op.biases, .channels = op.pass.cache.shape.channels()};
    op.pass.list_tokens(run, row, conv.tokens);
    const int first = std::max(begin - row * op.heads(), 0);
    if (SoloTeam team; first == 0) op.find_factors(team, row, mixed);
    for (int index = first; index < std::min(end - row * op.heads(), op.heads()); ++index) {
      const CausalConvOp::Head head = op.head(index);
      conv.first = head.raw;
      conv.count = head.width;
      conv.out = mixed + head.mixed;
      const float scale = head.scale(convolve(conv));
      for (int i = 0; i < head.width && scale != 1; ++i) conv.out[i] *= scale;
      if (raw != nullptr) std::copy_n(conv.tokens[0] + head.raw, head.width, raw + head.raw);
    }
  }
}

void run_delta_rule(const DeltaRuleOp& op, int item, void (*run_chunk)(const DeltaChunk&)) {
  const DeltaShape& shape = op.pass.cache.shape;
  const int head = item % shape.value_heads;
  const int key_head = shape.key_head_of(head);
  const int size = shape.matrix_at(1);
  alignas(64) float working_state[kMaxDeltaKeyDim * kMaxDeltaValueDim];
  alignas(64) float updates[kDeltaChunk * kMaxDeltaValueDim];
  DeltaChunk chunk{.key_stride = shape.key_stride(),
                   .value_stride = shape.value_stride(),
                   .updates = updates,
                   .erases = !shape.is_mamba};
  for (DeltaWalk walk(op.pass, item / shape.value_heads); walk.goes_on(); walk.advance()) {
    if (chunk.state == nullptr || walk.restarts()) {
      if (walk.first_state() == nullptr) std::fill_n(working_state, size, 0);
      chunk.state =
          walk.first_state() != nullptr ? walk.first_state() + shape.matrix_at(head) : working_state;
      chunk.count = 0;
    }
    // The next path of a tree mostly starts with the same tokens as the last one.
    const int before = chunk.count;
    chunk.count = walk.count();
    chunk.known = 0;
    for (int i = 0; i < chunk.count; ++i) {
      const auto [mixed, row] = walk.token(i);
      if (i == chunk.known && i < before && chunk.tokens[i].key == mixed + shape.key_at(key_head))
        ++chunk.known;
      chunk.tokens[i] = {row >= 0 ? mixed + shape.query_at(key_head) : nullptr,
                         mixed + shape.key_at(key_head), mixed + shape.value_at(head),
                         mixed + shape.factors_at(head),
                         row >= 0 ? op.out.row<float>(row) + head * shape.value_stride() : nullptr};
    }
    chunk.folded = !walk.folds()                  ? nullptr
                   : walk.slot_state() != nullptr ? walk.slot_state() + shape.matrix_at(head)
                                                  : working_state;
    run_chunk(chunk);
    if (chunk.folded == nullptr) continue;
    if (float* snapshot = walk.snapshot_state())
      std::copy_n(chunk.folded, size, snapshot + shape.matrix_at(head));
    chunk.state = chunk.folded;
    chunk.count = 0;
  }
}

}  // namespace forerun
