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

}  // namespace forerun
