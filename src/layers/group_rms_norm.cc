#include "layers/group_rms_norm.h"

#include <algorithm>

namespace forerun {

GroupRmsNorm::GroupRmsNorm(const Builder& b, const GroupNormConfig& c) : epsilon_(c.norm.epsilon) {
  const int width = c.norm.size / c.groups;
  groups_ = {.width = std::min(width, c.own.count),
             .count = std::max(c.own.count / width, 1),
             .first = c.own.first / width};
  b.on_load([this, b, c](WeightLoader& loader) {
    const std::vector<float> stored = loader.floats(b.name("weight"), c.stored_size);
    std::vector<float> scale(c.own.count);
    for (int i = 0; i < c.own.count; ++i)
      scale[i] = stored[c.stored ? c.stored(c.own.first + i) : c.own.first + i] + c.norm.offset;
    scale_ = loader.upload(scale).data;
  });
  if (c.own.count >= width) return;
  // Ranks that share a KV head each add its squares, so this may exceed the width.
  const int summed = c.own.count * b.options().layout.tp / c.groups;
  gain_ = 1 / static_cast<float>(summed);
  sums_ = b.scratch(fmt::format("group norm {}", c.groups), [groups = c.groups](const ScratchAllocator& a) {
    return Sums{{a.arena, a.sizes.rows, groups, a.stack.options().layout.tp}, a.f32(groups)};
  });
}

void GroupRmsNorm::operator()(const Forward& f, Matrix in, Matrix out, int start) const {
  GroupRmsNormOp norm{groups_, scale_, epsilon_, {}, out};
  norm.groups.values = in;
  norm.groups.start = start;
  if (sums_) {
    const Sums& sums = f[*sums_];
    norm.mean_squares = sums.mean_squares.first(in.rows);
    f.enqueue(SumSquaresOp{norm.groups, gain_, sums.all_reduce.part.first(in.rows)});
    f.ranks()->tensor().all_reduce(sums.all_reduce, norm.mean_squares, Write::kStore);
  }
  f.enqueue(norm);
}

}  // namespace forerun
