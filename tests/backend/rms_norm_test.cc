#include <algorithm>
#include <tuple>

#include "backend/conformance.h"
#include "support/buffers.h"

namespace forerun {
namespace {

Rows normalise(Backend& backend, int cols, const std::vector<int>& chosen) {
  Arena arena(backend);
  Rows values = random_rows(1, 5, cols, 30);
  values[2] = random_floats(2, cols, 1e-3F);  // so small that epsilon counts
  const Matrix out =
      arena.matrix(backend.traits().activations, chosen.empty() ? 5 : static_cast<int>(chosen.size()), cols);
  backend.enqueue(RmsNormOp{upload_rows(backend, arena, DType::kF32, values),
                            {arena.copy_of(random_floats(3, cols)).data, 1e-5F},
                            out,
                            {.from = chosen.empty() ? DeviceSpan<int>() : arena.copy_of(chosen)}});
  return download_rows(backend, out);
}

}  // namespace

FORERUN_CONFORMANCE_TEST(RmsNormOp, MatchesThePlainFormulaForAllRowsAndChosenOnes) {
  for (const int cols : {3, 64, 961, 4096, 9000}) {
    const Rows all = normalise(backend(), cols, {});
    EXPECT_LE(relative_error(all, normalise(*reference_, cols, {})),
              tolerance_of(backend().traits().activations))
        << cols;
    EXPECT_EQ(normalise(backend(), cols, {4, 2}), (Rows{all[4], all[2]}));
  }
}

// CUDA fuses the two for up to 16 rows, if a segment of the inputs is short.
FORERUN_CONFORMANCE_TEST(NormedMatmulOp, GivesTheBitsOfTheNormAndThenTheMatmul) {
  for (const auto& [outputs, inputs, precision] : {std::tuple{300, 960, Precision::kBf16},
                                                   {70, 131, Precision::kBf16},
                                                   {130, 4090, Precision::kBf16},
                                                   {4100, 2048, Precision::kBf16},
                                                   {130, 1090, Precision::kInt4}}) {
    if (outputs > 1000 && GetParam() != "cuda") continue;  // so large that it gets 12 bits there
    const auto read = [cols = inputs](int first, int count, Bf16* out) {
      for (int row = first; row < first + count; ++row)
        out = std::ranges::transform(random_floats(row, cols), out, to_bf16).out;
    };
    const auto weight =
        backend().pack({.outputs = outputs, .inputs = inputs, .read = read, .precision = precision});
    for (const int rows : {1, 7, 13, 16, 17, 140}) {
      Arena arena(backend());
      const Matrix in = upload_rows(backend(), arena, DType::kF32, random_rows(1, rows, inputs, 30));
      const Norm norm{arena.copy_of(random_floats(3, round_up(inputs, kStrideUnit))).data, 1e-5F};
      const auto make_op = [&] {
        const Matrix normed = arena.matrix(backend().traits().activations, rows, in.cols);
        return NormedMatmulOp{{in, norm, normed},
                              {normed, *weight, arena.matrix(DType::kF32, rows, weight->cols)}};
      };
      const NormedMatmulOp together = make_op();
      const NormedMatmulOp apart = make_op();
      backend().enqueue(together);
      backend().enqueue(apart.norm);
      backend().enqueue(apart.matmul);
      EXPECT_EQ(download_rows(backend(), together.norm.out), download_rows(backend(), apart.norm.out));
      EXPECT_EQ(download_rows(backend(), together.matmul.out), download_rows(backend(), apart.matmul.out))
          << rows << " x " << inputs << " x " << outputs;
    }
  }
}

}  // namespace forerun
