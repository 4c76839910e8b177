#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/bf16.h"

// Weights that a checkpoint has quantised to a few bits: weight = low + step * code, so `step` is the scale
// and `low` the minimum.
namespace forerun {

constexpr int kLeastSpan = 16;    // the smallest group size
constexpr int kSuperBlock = 256;  // inputs

using CodeTable = std::array<std::uint8_t, 16>;

constexpr CodeTable around_128(std::array<int, 16> values) {
  CodeTable table{};
  for (std::size_t i = 0; i < table.size(); ++i) table[i] = values[i] + 128;
  return table;
}

// GGUF's IQ1, IQ2 and IQ3 types store an index for each 8 or 4 inputs, which picks a row of a fixed *grid*.
// A step is its super-block's unit times an odd number up to 31. The one type without a zero point, IQ1_S,
// has steps of up to 15 units, and lows of -7/8 or -9/8 of a step.
struct IqGrid {
  // A row's values are codes, or places in the format's table. The first four are in the low halves of the
  // bytes, and any others in the high halves.
  const std::uint32_t* rows;
  int index_bits;          // 8 to 12
  int width;               // the values in a row
  bool has_signs;          // each weight also has a sign, which is bit 3 of its place in the table
  float unit_divisor = 1;  // a unit is an fp16 divided by this power of two
};
constexpr int kLeastGridWidth = 4;
// The bit at which value `i` begins in its row of an IqGrid. It repeats every 8 values.
HOST_DEVICE constexpr int shift_in_grid_row(int i) { return i % 4 * 8 + (i & 4); }

struct CodeFormat {
  int bits = 0;   // 2 to 6, or 8
  int span = 0;   // the group size: 16, 32 or 64 inputs of one output share a step and a low
  int zero = -1;  // the zero point, if every low is -zero * step; else negative
  const CodeTable* table = nullptr;  // a codebook: only these 16 codes occur, and 4-bit indices are stored
  // GGUF's K-quants: each step and low is an integer *factor* of this many bits, times its super-block's
  // *unit*. The factors are signed if there is a zero point. 0 for other formats.
  int factor_bits = 0;
  const IqGrid* grid = nullptr;  // a back end may store the indices in place of the codes

  bool operator==(const CodeFormat&) const = default;

  // IQ1 to IQ3, Q2_K and Q3_K. People choose them to fit a model in memory, so back ends avoid widening them.
  bool is_low_bit() const { return grid != nullptr || (factor_bits > 0 && bits < 4); }

  // The 32-bit words for 64 inputs, with their steps and lows in bf16.
  HOST_DEVICE int words_of_group() const { return 2 * bits + (zero < 0 ? 64 : 32) / span; }

  // A format that can hold the codes of both formats.
  CodeFormat with(const CodeFormat& other) const;
};

// Twice the values of FP4 (E2M1), whose top bit is the sign.
inline constexpr CodeTable kTwiceE2M1 = around_128({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12});
inline constexpr CodeFormat kMxfp4{4, 32, 128, &kTwiceE2M1};
inline constexpr CodeFormat kNvfp4{4, 16, 128, &kTwiceE2M1};

// The buffers that a CodeReader fills with whole rows. A row has a byte for each input, and a step, a low and
// units for each kLeastSpan inputs, whatever its format's span.
struct CodeRows {
  std::uint8_t* codes;
  float* steps;
  float* lows;
  std::uint32_t* units;  // with factor_bits two fp16, for the step and for minus the low; with a grid a float
  std::uint16_t* indices;  // only with a grid: for each kLeastGridWidth inputs, the row that they are part of

  CodeRows from(std::int64_t input) const {
    return {codes + input, steps + input / kLeastSpan, lows + input / kLeastSpan, units + input / kLeastSpan,
            indices + input / kLeastGridWidth};
  }

  // A step and a low in bf16, which every format uses except super-blocks on the CPU. The low is scaled by
  // the step's rounding error, so that a weight of zero stays near zero.
  struct Grid {
    Bf16 step;
    Bf16 low;
  };
  Grid grid_at(std::int64_t input) const {
    const float step = steps[input / kLeastSpan];
    const Bf16 rounded = to_bf16(step);
    return {rounded, to_bf16(lows[input / kLeastSpan] * (step != 0 ? to_float(rounded) / step : 1))};
  }
};

// These fill `count` rows from `first` on. Several threads may call them at once.
using RowReader = std::function<void(int first, int count, Bf16* rows)>;
using CodeReader = std::function<void(int first, int count, CodeRows rows)>;

// A quantised matrix. Its number of inputs is a multiple of kLeastSpan.
struct CodedMatrix {
  CodeFormat format;
  CodeReader read;
  // Optional, for a matrix that joins several: the format of some rows, which may be smaller than `format`.
  std::function<CodeFormat(int first, int count)> format_of_rows;

  CodeFormat format_of(int first, int count) const {
    return format_of_rows ? format_of_rows(first, count) : format;
  }
  // For a caller that cuts or reorders the rows' super-blocks.
  void drop_super_blocks() {
    format = {format.bits, format.span, format.zero, format.table};
    format_of_rows = nullptr;
  }
};

// Owns the memory of CodeRows with `inputs` weights in all.
class CodeBuffer {
 public:
  explicit CodeBuffer(std::size_t inputs)
      : codes_(inputs),
        steps_(inputs / kLeastSpan),
        lows_(inputs / kLeastSpan),
        units_(inputs / kLeastSpan),
        indices_(inputs / kLeastGridWidth) {}

  CodeRows rows() { return {codes_.data(), steps_.data(), lows_.data(), units_.data(), indices_.data()}; }
  float value(std::size_t input) const {
    return lows_[input / kLeastSpan] + steps_[input / kLeastSpan] * static_cast<float>(codes_[input]);
  }

 private:
  std::vector<std::uint8_t> codes_;
  std::vector<float> steps_;
  std::vector<float> lows_;
  std::vector<std::uint32_t> units_;
  std::vector<std::uint16_t> indices_;
};

// A reader that dequantises the codes to bf16.
RowReader widened(CodeReader read, int inputs);

}  // namespace forerun
