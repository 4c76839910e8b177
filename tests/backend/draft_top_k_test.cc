#include <optional>

#include "backend/conformance.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

// With `candidates`, the op also gets its optional inputs: a row map, biases and a confidence.
std::vector<DraftToken> guess(Backend& backend, const Floats& logits, float temperature,
                              std::optional<int> candidates) {
  Stage stage(backend, 1, 8);
  Part part = decoding({1, 2});
  part.sampling = {.seed = 5, .temperature = temperature};
  std::vector<Token> tokens(logits.size());
  for (int i = 0; i < std::ssize(tokens); ++i) tokens[i] = 3 * i;
  const Batch batch = stage.lay_out({part});
  const DeviceTable<DraftToken> guesses = stage.arena.table<DraftToken>(1, kMaxDraftTopK);
  const auto matrix = [&](const Rows& rows) { return upload_rows(backend, stage.arena, DType::kF32, rows); };
  DraftTopKOp op{stage.sequences, batch, matrix({logits}), stage.arena.copy_of(tokens), guesses};
  if (candidates) {
    op.logits = matrix({Floats(logits.size()), logits});
    op.logit_rows = stage.arena.copy_of(std::vector{1});
    op.biases = matrix({random_floats(1, op.logits.cols)});
    op.candidates = *candidates;
    op.confidences = matrix({{0.5F}});
  }
  backend.enqueue(op);
  return download(backend, guesses[0]);
}

}  // namespace

FORERUN_CONFORMANCE_TEST(DraftTopKOp, AgreesWithSorting) {
  for (const auto& [size, spread] : {std::pair{4, 1.0F}, {200, 3.0F}, {5003, 60.0F}, {130'003, 900.0F}}) {
    for (const auto& [temperature, candidates] :
         {std::pair{0.0F, std::optional<int>()}, {0.7F, {}}, {0.7F, 0}, {0.0F, 6}}) {
      const Floats logits = random_floats(size, size, spread);
      const std::vector<DraftToken> actual = guess(backend(), logits, temperature, candidates);
      const std::vector<DraftToken> expected = guess(*reference_, logits, temperature, candidates);
      ASSERT_GT(expected[3].chance, 0);
      for (int i = 0; i < kMaxDraftTopK; ++i) {
        EXPECT_EQ(actual[i].token, expected[i].token) << size << ' ' << i;
        EXPECT_NEAR(actual[i].chance, expected[i].chance, 1e-5);
      }
    }
  }
}

}  // namespace forerun
