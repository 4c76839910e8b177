#include "backend/cpu/matmul_runner.h"

#include <algorithm>

#include "backend/cpu/element.h"
#include "backend/cpu/lora_panels.h"

namespace forerun::cpu {

void MatmulRunner::multiply(const MatmulOp& op, std::span<const bool> skipped) {
  const auto& [in, weight, out, write, groups] = op;
  const auto& panels = static_cast<const Panels&>(weight);
  const bool is_quantised = panels.precision != Precision::kBf16 && panels.precision != Precision::kFp8;
  tasks_.clear();
  first_rows_.clear();
  groups_.clear();
  for (int group = 0; group < panels.groups; ++group) {
    if (!skipped.empty() && skipped[group]) continue;
    const int end = groups.start(group + 1, panels.groups, in.rows);
    for (int row = groups.start(group, panels.groups, in.rows); row < end; row += tasks_.back().rows) {
      MatmulTask& task = tasks_.emplace_back(panels.task(group, in, out, write));
      task.in = element(in, row, 0);
      task.out = element(out, row, 0);
      task.rows = is_quantised ? std::min(kBlockRows, end - row) : end - row;
      first_rows_.push_back(row);
      groups_.push_back(group);
    }
  }
  if (tasks_.empty()) return;
  if (is_quantised) round_inputs(panels, in);
  if (panels.lora() != nullptr) shrink(*panels.lora(), in);
  const int units = panels.units();
  pool_.for_each(static_cast<int>(tasks_.size()) * units,
                 [&](int item, int) { kernels_.matmul(tasks_[item / units], item % units); });
}

// Computes A x for all rows, and hands it to the tasks.
void MatmulRunner::shrink(const LoraPanels& lora, Matrix in) {
  shrunk_.assign(std::size_t{1} * in.rows * lora.shrunk_stride(), 0);
  const Matrix shrunk{shrunk_.data(), in.type, in.rows, lora.rank(), lora.shrunk_stride()};
  shrink_tasks_.clear();
  for (std::size_t i = 0; i < tasks_.size(); ++i) {
    tasks_[i].lora = lora.expand_task(groups_[i], shrunk.from(first_rows_[i]));
    constexpr int kRows = 16;  // few enough that their inputs stay in the cache while A streams by
    for (int row = first_rows_[i], end = row + tasks_[i].rows; row < end; row += kRows) {
      for (int rank = 0; rank < lora.rank(); rank += kShrinkRanks)
        shrink_tasks_.push_back(lora.shrink_task(
            groups_[i], rank, in.from(row).first(std::min(kRows, end - row)), shrunk.from(row)));
    }
  }
  pool_.split(static_cast<int>(shrink_tasks_.size()), [&](int begin, int end) {
    for (int i = begin; i < end; ++i) kernels_.shrink(shrink_tasks_[i]);
  });
}

void MatmulRunner::round_inputs(const Panels& panels, Matrix in) {
  const std::size_t width = panels.input_groups();
  // The sums in a ByteGroup depend on the span and the zero point, so an up projection may need its own.
  const CodeWords& codes = tasks_[0].codes;
  const CodeWords& up = tasks_[0].up.codes;
  const bool has_copy = panels.gated && (up.span != codes.span || up.zero != codes.zero);
  const std::size_t copy = has_copy ? width * in.rows : 0;  // where it starts
  rounded_.resize(std::max(rounded_.size(), copy + width * in.rows));
  for (std::size_t i = 0; i < tasks_.size(); ++i) {
    tasks_[i].in = &rounded_[width * first_rows_[i]];
    if (has_copy) tasks_[i].up.in = &rounded_[copy + width * first_rows_[i]];
  }
  pool_.split(first_rows_.back() + tasks_.back().rows, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) {
      const auto task = std::ranges::upper_bound(first_rows_, row) - first_rows_.begin() - 1;
      if (task < 0 || row >= first_rows_[task] + tasks_[task].rows) continue;  // in a skipped group
      const auto round = [&](const CodeWords& layout, std::size_t start) {
        kernels_.round_to_bytes(element(in, row, 0), panels.input_groups(), panels.precision, layout,
                                &rounded_[start + width * first_rows_[task] + row - first_rows_[task]],
                                tasks_[task].rows);
      };
      round(codes, 0);
      if (has_copy) round(up, copy);
    }
  });
}

}  // namespace forerun::cpu
