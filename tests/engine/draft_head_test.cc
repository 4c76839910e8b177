#include "draft/eagle_model.h"
#include "support/backends.h"
#include "support/buffers.h"

namespace forerun {
namespace {

using DraftHead = OnEachBackend;

TEST_P(DraftHead, ALargeOneGivesFewRowsNearlyTheSameLogitsIn8Bits) {
  const ModelConfig shape{.vocabulary = 66'000,
                          .hidden = 1024,
                          .inner = 8,
                          .heads = {1, 1, 8},
                          .layers = {{}},
                          .ropes = {{.frequencies = {1, 0.2F, 0.04F, 0.008F}}},
                          .max_length = 16,
                          .norm_epsilon = 1e-6F};
  if (backend().traits().thin_head_bytes > sizeof(Bf16) * shape.head_parameters())
    GTEST_SKIP() << "it keeps one head";
  const auto tensors = make_random_tensors(1, true);
  const Model target(backend(), shape, *tensors, {});
  for (const bool own_head : {false, true}) {
    const EagleModel drafter(target, *tensors,
                             {.shape = shape, .first_layer = "layers.0.", .taps = {0, 0, 1}},
                             *make_random_tensors(2, own_head), Precision::kBf16);
    Arena arena(backend());
    const EagleActivations memory = drafter.make_activations(arena, 9, 9, 16);
    const Matrix states = upload_rows(backend(), arena, DType::kF32, random_rows(3, 9, shape.hidden));
    Rows wide = download_rows(backend(), drafter.predict(states, memory));
    wide.pop_back();
    const float error =
        relative_error(download_rows(backend(), drafter.predict(states.first(8), memory)), wide);
    EXPECT_GT(error, 1e-4) << own_head;
    EXPECT_LT(error, 1e-2) << own_head;
  }
}

FORERUN_TEST_ON(DraftHead, fast_backends());

}  // namespace
}  // namespace forerun
