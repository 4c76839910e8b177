#include <algorithm>

#include "backend/conformance.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

// The rows of logits are:
//   0-3    a chunk from the middle of a prompt, without alternatives
//   4-6    the last chunk of a prompt
//   7-11   a tree that accepted nodes 0, 2 and 4
//   12     a request that wants no log-probabilities
//   13-14  padding
std::vector<Score> logprobs(Backend& backend, int vocabulary) {
  std::mt19937 random(1);
  const std::vector<Token> tokens = random_tokens(20, vocabulary, random);
  std::vector<Part> parts{prefilling(tokens, 14, 4), prefilling(tokens, 17, 3), decoding(tokens),
                          decoding(tokens)};
  parts[0].scores_prompt = parts[1].scores_prompt = true;
  parts[1].sampling.alternatives = 1;
  parts[2].sampling.alternatives = std::min(vocabulary, kMaxAlternatives);
  for (const int parent : {0, 0, 1, 2}) parts[2].tree.add_child(parent, 0, 0);
  const std::vector<Outcome> outcomes{{}, {.count = 1}, accepting(parts[2].tree, 4), {.count = 1}};

  Stage stage(backend, 4, 20);
  const Batch batch = stage.lay_out(parts, 2);
  const Rows logits = random_rows(2, batch.logit_rows.size, vocabulary, 9);  // bf16 values, so with many ties
  const LogprobsOp op{stage.sequences, batch, stage.arena.copy_of(outcomes),
                      upload_rows(backend, stage.arena, DType::kF32, logits),
                      stage.arena.span<Score>(batch.logit_rows.size)};
  backend.enqueue(op);
  return download(backend, op.scores);
}

}  // namespace

FORERUN_CONFORMANCE_TEST(LogprobsOp, MatchesTheReferenceOnPromptRowsAndAcceptedNodes) {
  // A GPU spreads a row of the largest vocabulary over a cluster of blocks.
  for (const int vocabulary : {3, kMaxAlternatives, 1001, backend().traits().runs_ahead() ? 130'003 : 5003}) {
    const std::vector<Score> actual = logprobs(backend(), vocabulary);
    std::vector<Score> expected = logprobs(*reference_, vocabulary);
    ASSERT_LT(expected[0].logprob, 0);
    ASSERT_LT(expected[11].alternatives[2].logprob, 0);
    expected[8] = expected[10] = {};  // only the reference also scores rejected nodes
    for (std::size_t row = 0; row < expected.size(); ++row) {
      SCOPED_TRACE(testing::Message() << "vocabulary " << vocabulary << ", row " << row);
      EXPECT_NEAR(actual[row].logprob, expected[row].logprob, 3e-5);
      for (int i = 0; i < kMaxAlternatives; ++i) {
        EXPECT_EQ(actual[row].alternatives[i].token, expected[row].alternatives[i].token);
        EXPECT_NEAR(actual[row].alternatives[i].logprob, expected[row].alternatives[i].logprob, 3e-5);
      }
    }
  }
}

}  // namespace forerun
