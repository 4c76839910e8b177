// The CPU and CUDA back ends have kernels of their own for LayerNormOp and for GELU.
#include <cmath>
#include <numbers>

#include "backend/conformance.h"
#include "support/buffers.h"

namespace forerun {

FORERUN_CONFORMANCE_TEST(LayerNormOp, MatchesThePlainFormula) {
  for (const int cols : {3, 64, 389, 1280, 1300}) {
    Rows values = random_rows(1, 4, cols, 30);
    values[1] = random_floats(2, cols, 1e-3F);  // so small that epsilon counts
    for (float& value : values[2]) value += 100;
    const auto normalise = [&](Backend& own) {
      Arena arena(own);
      const Matrix matrix = upload_rows(own, arena, DType::kF32, values);
      const Norm norm{arena.copy_of(random_floats(3, cols)).data, 1e-5F,
                      arena.copy_of(random_floats(4, cols)).data};
      const Matrix rounded = arena.matrix(own.traits().activations, matrix.rows, cols);
      own.enqueue(LayerNormOp{matrix, norm, rounded});
      own.enqueue(LayerNormOp{matrix, norm, matrix});
      EXPECT_LE(relative_error(download_rows(own, rounded), download_rows(own, matrix)), 1.0 / 256) << cols;
      return download_rows(own, matrix);
    };
    EXPECT_LE(relative_error(normalise(backend()), normalise(*reference_)), 1e-5) << cols;
  }
}

FORERUN_CONFORMANCE_TEST(ActivationOp, BothGelusFollowTheirFormulasAtEverySize) {
  Rows values(1);
  for (int step = -2000; step <= 2000; ++step) values[0].push_back(std::sinh(static_cast<float>(step) / 100));
  Arena arena(backend());
  const Matrix in = upload_rows(backend(), arena, DType::kF32, values);
  const Matrix out = arena.matrix(backend().traits().activations, 1, in.cols);
  for (const bool uses_tanh : {false, true}) {
    using enum ActivationOp::Function;
    backend().enqueue(ActivationOp{uses_tanh ? kTanhGelu : kGelu, in, out});
    const Rows results = download_rows(backend(), out);
    for (int i = 0; i < in.cols; ++i) {
      const double x = values[0][i];
      const double sign = uses_tanh ? std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))
                                    : std::erf(x / std::numbers::sqrt2);
      const double exact = 0.5 * x * (1 + sign);
      const double rounding = out.type == DType::kF32 ? 0 : std::abs(exact) / 256;
      EXPECT_NEAR(results[0][i], exact, 2e-6 * std::abs(x) + rounding) << x << ", " << uses_tanh;
    }
  }
}

}  // namespace forerun
