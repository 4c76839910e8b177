#include "draft/eagle_model.h"
#include "support/backends.h"
#include "support/buffers.h"

namespace forerun {
namespace {

using DraftHead = OnEachBackend;

TEST_P(DraftHead, GivesNearlyTheSameLogitsInFewerBits) {
  LlamaConfig shape{
      {.vocabulary = 300, .hidden = 192, .intermediate = 8, .num_layers = 1, .norm = {192, 1e-6F}}};
  shape.add_layer({.hidden = 192,
                   .heads = {1, 1, 8},
                   .rope = {.frequencies = {1, 0.2F, 0.04F, 0.008F}, .max_length = 16}});
  const auto tensors = make_random_tensors(1, true);
  const Model target(backend(), llama_decoder(shape), *tensors, {});
  for (const bool own_head : {false, true}) {
    const auto logits_in = [&](Precision precision) {
      const EagleModel drafter(target, *tensors,
                               {.shape = shape, .first_layer = "layers.0.", .aux_layers = {0, 0, 1}},
                               *make_random_tensors(2, own_head), {precision});
      Arena arena(backend());
      const EagleActivations memory = drafter.make_activations(arena, 3, 3, 16);
      const Matrix states = upload_rows(backend(), arena, DType::kF32, random_rows(3, 3, shape.hidden));
      return download_rows(backend(), drafter.predict({}, states, memory));
    };
    const Rows exact = logits_in(Precision::kBf16);
    for (const auto& [precision, most] :
         {std::pair{Precision::kInt8, 0.015F}, {Precision::kFp8, 0.06F}, {Precision::kInt4, 0.15F}}) {
      if (precision == Precision::kFp8 && !backend().traits().has_fp8) continue;
      const float error = relative_error(logits_in(precision), exact);
      EXPECT_GT(error, most / 10) << own_head;
      EXPECT_LT(error, most) << own_head;
    }
  }
}

FORERUN_TEST_ON(DraftHead, fast_backends());

}  // namespace
}  // namespace forerun
