#include "backend/conformance.h"
#include "support/buffers.h"

namespace forerun {
namespace {

// Copies five rows into five others, and expects `sources[i]` in row i, or the old contents where that is -1.
void expect_copy(Backend& backend, const std::vector<int>& from, const std::vector<int>& to,
                 const std::vector<int>& sources) {
  for (const DType type : {DType::kF32, backend.traits().activations}) {
    for (const int cols : {1, 3, 64, 961, 17'001}) {
      Rows in = random_rows(1, 5, cols, 30);
      for (Floats& row : in) {
        for (float& value : row) value *= 1.003F;  // no longer exact in bf16
      }
      in[4][0] = 1 + 0x1p-8F;  // halfway between two bf16 values
      Rows expected = random_rows(2, 5, cols);
      Arena arena(backend);
      const auto list = [&](const std::vector<int>& rows) {
        return rows.empty() ? DeviceSpan<int>() : arena.copy_of(rows);
      };
      const Matrix out = upload_rows(backend, arena, type, expected);
      backend.enqueue(CopyRowsOp{upload_rows(backend, arena, DType::kF32, in), out, {list(from), list(to)}});

      for (int row = 0; row < 5; ++row) {
        if (sources[row] >= 0) expected[row] = in[sources[row]];
        for (float& value : expected[row]) value = type == DType::kF32 ? value : to_float(to_bf16(value));
      }
      EXPECT_EQ(download_rows(backend, out), expected) << backend.traits().name << ' ' << cols;
    }
  }
}

}  // namespace

FORERUN_CONFORMANCE_TEST(CopyRowsOp, CopiesGathersAndScattersRowsAndRoundsToNearestEven) {
  for (Backend* on : {&backend(), reference_.get()}) {
    expect_copy(*on, {}, {}, {0, 1, 2, 3, 4});
    expect_copy(*on, {4, -1, 0, 4, 2}, {}, {4, -1, 0, 4, 2});
    expect_copy(*on, {}, {3, -1, 0}, {2, -1, -1, 0, -1});
    expect_copy(*on, {4, -1, 1, 3, 4, 0}, {2, 0, -1, 4, 1, -1}, {-1, 4, 4, -1, 3});
  }
}

}  // namespace forerun
