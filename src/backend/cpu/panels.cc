#include "backend/cpu/panels.h"

#include <algorithm>
#include <cstring>

namespace forerun::cpu {

Panels::Panels(const WeightSource& source, int panel_cols, ThreadPool& pool)
    : Weight(source), panel_cols_(panel_cols), pairs_(round_up(ceil_div(inputs, 2), kPairUnit)) {
  const int parts = gated ? 2 : 1;
  const int count = units() * parts;
  const std::size_t panel_size = std::size_t{1} * pairs_ * panel_cols;
  panels_ = allocate_host(count * panel_size * sizeof(Pair), Pages::kHuge);
  if (!source.bias.empty()) bias_.resize(std::size_t{1} * count * panel_cols);

  pool.split(count, [&](int begin, int end) {
    std::vector<Bf16> stored(std::size_t{1} * panel_cols * inputs);
    for (int panel = begin; panel < end; ++panel) {
      const int first_col = panel / parts * panel_cols;
      const int first = panel % parts * cols + first_col;
      const int width = std::min(panel_cols, cols - first_col);
      source.read(first, width, stored.data());
      if (!bias_.empty()) std::copy_n(&source.bias[first], width, &bias_[panel * panel_cols]);
      Pair* target = static_cast<Pair*>(panels_.get()) + panel * panel_size;
      for (int input = 0; input < inputs; input += 2, target += panel_cols) {
        for (int col = 0; col < width; ++col) {
          const Bf16* pair = &stored[col * inputs + input];
          target[col] = pair[0].bits | (input + 1 < inputs ? Pair{pair[1].bits} << 16 : 0);
        }
      }
    }
  });
}

MatmulTask Panels::task(Matrix in, Matrix out, Write write) const {
  const Epilogue ungated = write == Write::kAdd ? Epilogue::kAdd : Epilogue::kStore;
  return {.in = in.data,
          .in_stride = in.stride,
          .rows = in.rows,
          .panels = static_cast<const Pair*>(panels_.get()),
          .pairs = pairs_,
          .bias = bias_.empty() ? nullptr : bias_.data(),
          .epilogue = gated ? Epilogue::kGate : ungated,
          .out = out.data,
          .out_stride = out.stride,
          .cols = cols};
}

void Panels::read_row(int output, float* out) const {
  const Pair* first = static_cast<const Pair*>(panels_.get()) +
                      std::size_t{1} * (output / panel_cols_) * pairs_ * panel_cols_ + output % panel_cols_;
  for (int input = 0; input < inputs; ++input) {
    out[input] = to_float({static_cast<std::uint16_t>(first[input / 2 * panel_cols_] >> (input % 2 * 16))});
  }
}

}  // namespace forerun::cpu
