#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/quantize.h"
#include "base/random.h"
#include "support/buffers.h"

// Random linear layers in every weight format.
namespace forerun {

inline Rows values_of_codes(Rows rows, Precision precision) {
  for (Floats& row : rows) {
    std::vector<Bf16> stored(row.size());
    std::ranges::transform(row, stored.begin(), to_bf16);
    const auto inputs = static_cast<int>(row.size());
    for (int first = 0; first < inputs; first += kGroupInputs) {
      const WeightGroup group = quantize(stored.data(), inputs, first / kGroupInputs, precision);
      for (int i = first; i < std::min(first + kGroupInputs, inputs); ++i) row[i] = group.value(i - first);
    }
  }
  return rows;
}

inline constexpr CodeTable kTable{1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 255};

// The scales of a K-quant. Its units are powers of two of either sign, and some are subnormal in fp16.
inline void set_factors(CodeFormat format, std::uint32_t of_span, std::uint32_t of_block, CodeRows out) {
  const std::uint32_t unit = (of_block % 3 == 0 ? 0x100 : 0x400 * (of_block % 3)) | (of_block & 0x8000);
  const auto count = 1U << format.factor_bits;
  *out.units = unit | 0x1000U << 16;
  *out.steps = half_to_float(unit) *
               (static_cast<float>(of_span % count) - static_cast<float>(format.zero < 0 ? 0 : count / 2));
  *out.lows = format.zero < 0 ? -half_to_float(0x1000) * static_cast<float>(of_span / count % count)
                              : static_cast<float>(-format.zero) * *out.steps;
}

// Grids with random rows, in the shapes of GGUF's IQ types. `Mask` keeps the bits that such a row may have.
template <int IndexBits, int Width, bool HasSigns, std::uint32_t Mask>
const IqGrid* random_grid() {
  static const std::vector<std::uint32_t> rows = [] {
    std::vector<std::uint32_t> all(1 << IndexBits);
    for (int i = 0; i < std::ssize(all); ++i) all[i] = random_word(IndexBits, i) & Mask;
    return all;
  }();
  static const IqGrid grid{rows.data(), IndexBits, Width, HasSigns};
  return &grid;
}

inline constexpr CodeTable kSignedTable =
    around_128({1, 3, 8, 20, 25, 43, 52, 62, -1, -3, -8, -20, -25, -43, -52, -62});

// IQ1_M's grid has all rows of -1, 0 and 1 with 1/8 added, and then with 1/8 subtracted.
inline constexpr CodeTable kEighths = around_128({-7, 1, 9, 17, -9, -1, 7, 15});
inline const IqGrid* random_grid_in_eighths() {
  static const std::vector<std::uint32_t> rows = [] {
    std::vector<std::uint32_t> all(4096);
    for (int i = 0; i < std::ssize(all); ++i)
      all[i] = (random_word(12, i % 2048) & 0x33333333) | i / 2048 * 0x44444444;
    return all;
  }();
  static const IqGrid grid{rows.data(), 12, 8, false, 8};
  return &grid;
}

// One weight of a format with a grid. `own` starts at the weight's input.
inline void set_grid_weight(CodeFormat format, int row, int input, CodeRows own) {
  const IqGrid& grid = *format.grid;
  const int i = input % grid.width;
  *own.indices = random_word(row, input - i) % (1U << grid.index_bits);
  const std::uint32_t sign = grid.has_signs ? random_word(row + 1000, input) & 8 : 0;
  const std::uint32_t place = (grid.rows[*own.indices] >> (i % 4 * 8 + i / 4 * 4) & 15) | sign;
  *own.codes = format.table != nullptr ? (*format.table)[place] : place;
  const std::uint32_t of_span = random_word(~row, input / format.span);
  const float unit = std::ldexp(static_cast<float>(random_word(row, ~(input / kSuperBlock)) % 4) - 1, -12);
  *own.units = bits_of(unit);
  *own.steps = unit * static_cast<float>(of_span % (grid.has_signs ? 16 : 8) * 2 + 1);
  *own.lows = *own.steps * (format.zero >= 0        ? static_cast<float>(-format.zero)
                            : of_span / 16 % 2 == 0 ? -0.875F
                                                    : -1.125F);
}

// Random quantised weights, whose scales (steps) and offsets (lows) are exact in bf16.
inline CodedMatrix random_codes(CodeFormat format, int inputs) {
  if (format.bits == 0) return {};
  return {format, [=](int first, int count, CodeRows out) {
            for (int i = 0; i < count * inputs; ++i) {
              const int row = first + i / inputs;
              if (format.grid != nullptr) {
                set_grid_weight(format, row, i % inputs, out.from(i));
                continue;
              }
              const std::uint32_t code = random_word(row, i % inputs) % (1U << format.bits);
              const std::uint32_t grid = random_word(~row, i % inputs / format.span);
              const int bits = format.table != nullptr ? 8 : format.bits;
              out.codes[i] = format.table != nullptr ? (*format.table)[code] : code;
              out.steps[i / kLeastSpan] = std::ldexp(static_cast<float>(grid % 16) - 7, -bits - 4);
              out.lows[i / kLeastSpan] = format.zero < 0
                                             ? static_cast<float>(grid / 16 % 32) / 64 - 0.25F
                                             : static_cast<float>(-format.zero) * out.steps[i / kLeastSpan];
              if (format.factor_bits > 0)
                set_factors(format, grid, random_word(row, ~(i % inputs / kSuperBlock)), out.from(i));
            }
          }};
}

struct Linear {
  int cols;
  int inputs;
  bool gated = false;
  bool biased = false;
  Write write = Write::kStore;
  Precision precision = Precision::kBf16;
  bool rounds_inputs = true;  // to FP8, as a GPU and the reference do
  CodeFormat codes;           // a checkpoint's own quantisation, unless bits is 0
  Gate gate;
  bool one_scale = false;  // FP8 with one scale per output

  Rows values() const {
    return random_rows(1, gated ? 2 * cols : cols, inputs, 2 / std::sqrt(static_cast<float>(inputs)));
  }

  // Packs for the reference the values that `other` multiplies by. A GPU dequantises to bf16, which rounds
  // them once more.
  std::unique_ptr<Weight> pack_like(const Backend& other, Backend& reference) const {
    if (other.traits().name != "cuda" || !(has_codes(precision) || codes.bits > 0)) return pack(reference);
    const Rows rounded = codes.bits > 0 ? values() : values_of_codes(values(), precision);
    WeightSource source = source_of(rounded);
    source.precision = Precision::kBf16;
    if (codes.bits > 0) source.read = widened(std::exchange(source.codes, {}).read, inputs);
    return reference.pack(source);
  }

  std::unique_ptr<Weight> pack(Backend& backend) const { return pack(backend, values()); }

  std::unique_ptr<Weight> pack(Backend& backend, const Rows& rows) const {
    return backend.pack(source_of(rows));
  }

  WeightSource source_of(const Rows& rows) const {
    const int outputs = gated ? 2 * cols : cols;
    return {outputs,
            inputs,
            gated,
            biased ? random_floats(2, outputs) : Floats(),
            [&](int first, int count, Bf16* out) {
              for (int row = first; row < first + count; ++row)
                out = std::ranges::transform(rows[row], out, to_bf16).out;
            },
            precision,
            1,
            bytes(),
            random_codes(codes, inputs),
            gate};
  }

  ByteReader bytes() const {
    return [*this](int first, int count, std::uint8_t* out, float* scales) {
      random_bytes(0, precision, inputs)(first, count, out, scales);
      const int row_scales = scales_in_row(precision, inputs);
      for (int i = 0; one_scale && i < count * row_scales; ++i) scales[i] = scales[i - i % row_scales];
    };
  }

  bool runs_on(const Backend& backend) const {
    return precision != Precision::kFp8 || backend.traits().has_fp8;
  }

  DType output_type(const Backend& backend) const {
    return gated ? backend.traits().activations : DType::kF32;
  }

  // With one scale per output, an FP8 sum stays in the tensor cores for up to 2,048 inputs, not 128.
  float tolerance(const Backend& backend) const {
    return tolerance_of(output_type(backend), precision) +
           (one_scale && backend.traits().name == "cuda" ? 1e-3F : 0);
  }

  // A CPU rounds the inputs of a quantised weight to int8, so these are chosen to survive that exactly. No
  // two neighbours add up to more than their group's largest value.
  Rows input(int rows) const {
    Rows values = random_rows(3, rows, inputs);
    if (precision == Precision::kFp8 && !rounds_inputs) return on_fp8_grid(values);
    for (int i = 0; i < rows * inputs && precision != Precision::kBf16 && !keeps_bytes(precision); ++i) {
      float& value = values[i / inputs][i % inputs];
      const int place = i % inputs % (precision == Precision::kCodes ? 32 : kGroupInputs);
      const float steps = place == 0 ? -127 : place == 1 ? 127 : std::round(value * 63);
      value = std::ldexp(steps, -6 - (i / inputs + i % inputs / kGroupInputs) % 3);
    }
    return values;
  }

  // Row i's input and initial output do not depend on `rows`. Checks that the next row is left untouched.
  Rows multiply(Backend& backend, const Weight& weight, int rows) const {
    Arena arena(backend);
    const Rows before = random_rows(4, rows + 1, cols);
    const Matrix out = upload_rows(backend, arena, output_type(backend), before);
    backend.enqueue(MatmulOp{upload_rows(backend, arena, backend.traits().activations, input(rows)), weight,
                             out.first(rows), write});
    Rows result = download_rows(backend, out);
    EXPECT_EQ(result.back(), before.back());
    result.pop_back();
    return result;
  }
};

inline Linear with_grid(int cols, int span, const IqGrid* grid) {
  return {.cols = cols,
          .inputs = 2 * kSuperBlock,
          .precision = Precision::kCodes,
          .codes = {4, span, 128, &kSignedTable, 0, grid}};
}

// Awkward sizes, and some deep enough for several chunks and segments.
inline const Linear kLayers[] = {
    {1, 1},
    {50, 37, false, true},
    {129, 200, false, false, Write::kAdd},
    {67, 131, true, true},
    {70, 1090, true},
    {130, 2100, false, true, Write::kAdd},
    {1, 1, false, false, Write::kStore, Precision::kInt4},
    {67, 131, true, true, Write::kStore, Precision::kInt4},
    {130, 700, false, true, Write::kAdd, Precision::kInt4},
    {50, 200, false, true, Write::kAdd, Precision::kInt8},
    {18, 5300, false, false, Write::kStore, Precision::kInt4},
    {70, 330, true, false, Write::kStore, Precision::kInt8},
    {130, 2100, false, true, Write::kAdd, Precision::kW8A8},
    {67, 131, true, true, Write::kStore, Precision::kW8A8},
    {3, 17'000, false, false, Write::kStore, Precision::kW8A8},
    {130, 2100, false, true, Write::kAdd, Precision::kFp8},
    {67, 131, true, true, Write::kStore, Precision::kFp8},
    {.cols = 50, .inputs = 192, .precision = Precision::kInt4, .codes = {4, 64}},
    {.cols = 50, .inputs = 80, .precision = Precision::kCodes, .codes = {2, 16}},
    {.cols = 3, .inputs = 128, .precision = Precision::kCodes, .codes = {3, 16, 4}},
    {.cols = 19, .inputs = 96, .gated = true, .precision = Precision::kCodes, .codes = {4, 32, 128, &kTable}},
    {.cols = 19, .inputs = 96, .precision = Precision::kCodes, .codes = {4, 32}},
    {.cols = 3, .inputs = 128, .precision = Precision::kCodes, .codes = {4, 32, 8}},
    {.cols = 3, .inputs = 96, .precision = Precision::kCodes, .codes = {5, 32, 16}},
    {.cols = 70, .inputs = 352, .biased = true, .precision = Precision::kCodes, .codes = kMxfp4},
    {.cols = 19, .inputs = 160, .biased = true, .precision = Precision::kCodes, .codes = {5, 32}},
    {.cols = 50, .inputs = 128, .write = Write::kAdd, .precision = Precision::kCodes, .codes = {6, 16, 32}},
    {.cols = 19, .inputs = 96, .precision = Precision::kCodes, .codes = {8, 32, 128}},
    {.cols = 130, .inputs = 528, .precision = Precision::kCodes, .codes = {8, 16}},
    {.cols = 3, .inputs = 256, .precision = Precision::kCodes, .codes = {2, 16, -1, nullptr, 4}},
    {.cols = 3, .inputs = 512, .precision = Precision::kCodes, .codes = {3, 16, 4, nullptr, 6}},
    {.cols = 50, .inputs = 512, .precision = Precision::kCodes, .codes = {4, 32, -1, nullptr, 6}},
    {.cols = 19, .inputs = 512, .precision = Precision::kCodes, .codes = {6, 16, 32, nullptr, 8}},
    {.cols = 3, .inputs = 256, .precision = Precision::kCodes, .codes = {4, 32, 128, &kTable, 6}},
    {.cols = 50,
     .inputs = 512,
     .precision = Precision::kCodes,
     .codes = {2, 32, -1, nullptr, 0, random_grid<11, 8, false, 0x33333333>()}},
    {.cols = 19,
     .inputs = 512,
     .gated = true,
     .precision = Precision::kCodes,
     .codes = {4, 16, 128, &kEighths, 0, random_grid_in_eighths()}},
    with_grid(50, 32, random_grid<8, 8, true, 0x77777777>()),
    with_grid(3, 16, random_grid<9, 8, true, 0x77777777>()),
    with_grid(3, 16, random_grid<10, 8, true, 0x77777777>()),
    with_grid(3, 32, random_grid<8, 4, true, 0x07070707>()),
    with_grid(19, 32, random_grid<9, 4, true, 0x07070707>()),
    {.cols = 19, .inputs = 80, .precision = Precision::kCodes, .codes = kNvfp4},
    {.cols = 130, .inputs = 16'384, .biased = true, .precision = Precision::kFp8, .one_scale = true},
    {.cols = 130, .inputs = 4096, .precision = Precision::kFp8, .one_scale = true},
    {.cols = 67, .inputs = 400, .gated = true, .precision = Precision::kFp8, .one_scale = true},
    {.cols = 19, .inputs = 30, .gated = true, .gate = kGeluGate},
    {.cols = 19,
     .inputs = 30,
     .gated = true,
     .biased = true,
     .gate = {.linear = 1.7F, .limit = 0.5F, .offset = 1}}};

}  // namespace forerun
