#include "backend/cpu/lora_panels.h"

#include <algorithm>
#include <map>
#include <utility>

#include "backend/cpu/matmul_runner.h"

namespace forerun::cpu {

static_assert(StackedLora::kRankUnit % kShrinkRanks == 0 && StackedLora::kInputUnit == kGroupSize);

LoraPanels::LoraPanels(const WeightSource& source, const Panels& base, const Kernels& kernels,
                       ThreadPool& pool)
    : inputs_(source.inputs), panel_cols_(kernels.panel_cols), first_ranks_(base.panels()) {
  StackedLora lora(source);
  rank_ = lora.rank;
  padded_inputs_ = lora.inputs;
  a_ = std::move(lora.a);
  if (!lora.gains.empty()) gains_.resize(std::size_t{1} * base.panels() * panel_cols_);

  // Fused layers make B block-diagonal, so a panel needs only a window of the ranks.
  int window = 1;
  std::map<int, int> first_rank_at;  // by a panel's first output
  for (int panel = 0; panel < base.panels(); ++panel) {
    const auto [first, count] = base.outputs_of(panel);
    int low = rank_;
    int high = 0;
    for (int i = 0; i < count * rank_; ++i) {
      if (lora.b[std::size_t{1} * first * rank_ + i].bits == 0) continue;
      low = std::min(low, i % rank_);
      high = std::max(high, i % rank_ + 1);
    }
    first_rank_at[first] = first_ranks_[panel] = low < high ? low : 0;
    window = std::max(window, high - low);
    if (!gains_.empty()) std::copy_n(&lora.gains[first], count, &gains_[panel * panel_cols_]);
  }
  const auto read_window = [&](int first, int count, Bf16* rows) {
    const int low = first_rank_at.at(first);
    std::fill_n(rows, count * window, Bf16{});
    for (std::size_t row = 0; std::cmp_less(row, count); ++row)
      std::copy_n(&lora.b[(first + row) * rank_ + low], std::min(window, rank_ - low), rows + row * window);
  };
  b_ = std::make_unique<Panels>(WeightSource{.outputs = source.outputs,
                                             .inputs = window,
                                             .gated = source.gated,
                                             .read = read_window,
                                             .groups = source.groups},
                                kernels, pool);
  shrunk_stride_ = round_up(
      std::max(rank_, std::ranges::max(first_ranks_) + round_up(window, 2 * kernels.pair_unit)), kStrideUnit);
}

ShrinkTask LoraPanels::shrink_task(int group, int first_rank, Matrix in, Matrix shrunk) const {
  const std::size_t row = std::size_t{1} * group * rank_ + first_rank;
  return {.in = in.data,
          .in_stride = in.stride,
          .rows = in.rows,
          .a = &a_[row * padded_inputs_].bits,
          .inputs = padded_inputs_,
          .out = element(shrunk, 0, first_rank),
          .out_stride = shrunk.stride};
}

ExpandTask LoraPanels::expand_task(int group, Matrix shrunk) const {
  const MatmulTask b = b_->task(group, shrunk, {}, Write::kStore);
  const int first_panel = group * b_->panels() / b_->groups;
  return {.shrunk = shrunk.data,
          .shrunk_stride = shrunk.stride,
          .planes = b.planes,
          .plane_pairs = b.plane_pairs,
          .pairs = b.pairs,
          .first_ranks = &first_ranks_[first_panel],
          .gains = gains_.empty() ? nullptr : &gains_[first_panel * panel_cols_]};
}

void LoraPanels::adapt_row(int output, float* row) const {
  std::vector<float> b(b_->inputs);
  b_->read_row(output, b.data());
  const int first = first_ranks_[output / panel_cols_];
  for (int k = 0; k < std::min(b_->inputs, rank_ - first); ++k) {
    const Bf16* a = &a_[std::size_t{1} * (first + k) * padded_inputs_];
    for (int input = 0; input < inputs_; ++input) row[input] += b[k] * to_float(a[input]);
  }
  for (int input = 0; input < inputs_ && !gains_.empty(); ++input) row[input] *= gains_[output];
}

}  // namespace forerun::cpu
