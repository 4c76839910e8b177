#pragma once

#include <type_traits>

#include "backend/cpu/simd/byte_rows.h"
#include "backend/cpu/simd/coded_matmul.h"
#include "backend/cpu/simd/lora.h"
#include "backend/cpu/simd/pair_matmul.h"
#include "backend/cpu/simd/quantized_matmul.h"
#include "backend/cpu/simd/tile_matmul.h"

namespace forerun::cpu {

// Multiplies a unit's panels with the kernel for their format, and applies the epilogue.
template <class Isa>
class Matmul : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;
  static constexpr int kVectors = Isa::kPanelVectors;

 public:
  static constexpr int kCols = kVectors * S::kLanes;

  static void run(const MatmulTask& task, int unit) {
    const int panels = task.epilogue == Epilogue::kGate ? 2 : 1;
    // 12-bit weights are widened once for each block, so their blocks are larger.
    const int block_rows = task.first_exceptions != nullptr ? 2 * kBlockRows : kBlockRows;
    const Pair* words = task.planes + std::int64_t{unit} * (task.pairs + task.up.pairs) * S::kLanes;
    Floats sums[2][2 * kBlockRows][kVectors];
    for (int row = 0; row < task.rows; row += block_rows) {
      MatmulTask block = task;
      block.in = static_cast<const char*>(task.in) + std::int64_t{row} * task.in_stride * S::kActivationBytes;
      block.rows = S::min(block_rows, task.rows - row);
      for (int i = 0; i < panels; ++i) {
        const int panel = unit * panels + i;
        if (task.lora.shrunk != nullptr) Lora<Isa>::prefetch(task.lora, panel);
        if (i == 1) {
          block.pairs = task.up.pairs;
          block.codes = task.up.codes;
          if (task.up.in != nullptr) block.in = task.up.in;
        }
        multiply(block, words + i * task.pairs * S::kLanes, panel, sums[i]);
        if (task.lora.shrunk != nullptr) Lora<Isa>::expand(task.lora, panel, row, block.rows, sums[i]);
      }
      finish(task, unit, row, block.rows, sums[0], sums[1]);
    }
  }

 private:
  static void multiply(const MatmulTask& task, const Pair* panel, int index, Floats (*sums)[kVectors]) {
    using Pairs = std::conditional_t<S::kHasTiles, TileMatmul<Isa>, PairMatmul<Isa>>;
    using Bytes = std::conditional_t<S::kHasTiles, TileMatmul<Isa>, QuantizedMatmul<Isa>>;
    __builtin_memset(sums, 0, task.rows * sizeof *sums);
    switch (task.precision) {
      case Precision::kBf16:
        if constexpr (S::kHasTwelveBits) {
          if (task.first_exceptions != nullptr) return Pairs::add_twelve_bits(task, panel, index, sums);
        }
        return Pairs::add_bf16(task, panel, sums);
      case Precision::kFp8:
        return Pairs::add_fp8(task, panel, sums);
      case Precision::kInt8:
        return Bytes::template add_codes<8>(task, panel, sums);
      case Precision::kInt4:
        return Bytes::template add_codes<4>(task, panel, sums);
      case Precision::kW8A8:
        return Bytes::add_w8a8(task, panel, sums);
      case Precision::kCodes:
        return CodedMatmul<Isa>::add(task, panel, sums);
    }
  }

  static Floats through(const Gate& form, Floats gate, Floats value) {
    const Floats limit = S::all(form.limit);
    gate = gate > limit ? limit : gate;
    value = S::max(value > limit ? limit : value, -limit);
    return gate / (1.0F + S::exp(-gate * (form.linear + form.cubic * gate * gate))) * (value + form.offset);
  }

  // The epilogue: bias, then gate or residual add. It writes whole vectors, with zeros past the last column
  // even for a row that is not finite, since later rows reuse the padding.
  static void finish(const MatmulTask& given, int unit, int first_row, int rows, Floats (*sums)[kVectors],
                     Floats (*gated)[kVectors]) {
    const MatmulTask task = given;
    const auto for_each = [&](auto write) __attribute__((always_inline)) {
      for (int v = 0, col = unit * kCols; v < kVectors && col < task.cols; ++v, col += S::kLanes) {
        const auto is_column = S::first_lanes(S::all(1), task.cols - col) != 0;
        std::int64_t index = std::int64_t{first_row} * task.out_stride + col;
        for (int row = 0; row < rows; ++row, index += task.out_stride) write(row, v, index, is_column);
      }
    };
    const auto biased = [&](Floats sum, int panel, int v) {
      return task.bias == nullptr ? sum : sum + S::floats(task.bias + panel * kCols + v * S::kLanes);
    };
    if (task.epilogue == Epilogue::kGate) {
      return for_each([&](int row, int v, std::int64_t index, auto is_column) {
        const Floats result =
            through(task.gate, biased(sums[row][v], 2 * unit, v), biased(gated[row][v], 2 * unit + 1, v));
        S::store_activations(task.out, index, is_column ? result : Floats{});
      });
    }
    for_each([&](int row, int v, std::int64_t index, auto is_column) {
      float* out = static_cast<float*>(task.out) + index;
      const Floats result = is_column ? biased(sums[row][v], unit, v) : Floats{};
      S::store(out, task.epilogue == Epilogue::kAdd ? S::floats(out) + result : result);
    });
  }
};

}  // namespace forerun::cpu
