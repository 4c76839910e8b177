#include "layers/lookup_table.h"

#include <gtest/gtest.h>

#include "backend/reference/reference_backend.h"
#include "base/fp8.h"
#include "base/random.h"

namespace forerun {
namespace {

constexpr int kTableRows = 7;
constexpr int kTableCols = 160;

TEST(LookupTable, KeepsCodesInTheBytesOfTheirFile) {
  // Q4_0, Q5_1, Q8_0 and MXFP4, with the bytes that a row takes.
  for (const auto& [format, row_bytes] :
       {std::pair{CodeFormat{4, 32, 8}, 90}, {{5, 32}, 120}, {{8, 32, 128}, 170}, {kMxfp4, 90}}) {
    const CodeReader read = [&](int first, int count, CodeRows out) {
      for (int i = 0; i < count * kTableCols; ++i) {
        const std::uint32_t code = random_word(first, i) % (1U << format.bits);
        const int eighths = 1 + first + i / format.span;
        const float step = static_cast<float>(eighths) / 8;
        out.codes[i] = format.table != nullptr ? (*format.table)[code] : code;
        out.steps[i / kLeastSpan] = step;
        out.lows[i / kLeastSpan] = format.zero < 0 ? 1 - step : step * static_cast<float>(-format.zero);
      }
    };
    const auto backend = make_reference_backend();
    const LookupTable table(*backend,
                            {.rows = kTableRows, .cols = kTableCols, .codes = CodedMatrix{format, read}});
    EXPECT_EQ(table.bytes, kTableRows * row_bytes + 1);
    CodeBuffer expected(kTableCols);
    for (int row = 0; row < kTableRows; ++row) {
      read(row, 1, expected.rows());
      for (int col = 0; col < kTableCols; ++col)
        ASSERT_EQ(table.rows().at(row, col), expected.value(col)) << format.bits;
    }
  }
}

TEST(LookupTable, KeepsEveryFp8Value) {
  const auto byte_at = [](int row, int col) {
    return static_cast<std::uint8_t>(row % 2 * 128 + (row + col) % 127);
  };
  const ByteReader read = [&](int row, int, std::uint8_t* bytes, float* scales) {
    for (int col = 0; col < kTableCols; ++col) bytes[col] = byte_at(row, col);
    scales[0] = 0.3F, scales[1] = 5;
  };
  const auto backend = make_reference_backend();
  const LookupTable table(
      *backend, {.rows = kTableRows, .cols = kTableCols, .byte_format = Precision::kFp8, .bytes = read});
  EXPECT_EQ(table.bytes, kTableRows * 168 + 1);
  for (int row = 0; row < kTableRows; ++row) {
    for (int col = 0; col < kTableCols; ++col)
      ASSERT_EQ(table.rows().at(row, col), fp8_to_float(byte_at(row, col)) * (col < 128 ? 0.3F : 5));
  }
}

}  // namespace
}  // namespace forerun
