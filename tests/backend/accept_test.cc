// Faults that other engines have had between verifying a chain and planning the next round.
#include "support/backends.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

using Tokens = std::vector<Token>;

class Committing : public OnEachBackend {
 protected:
  // After the five tokens 1, 1, 1, 1, 1. The end tokens are 2 and 0, which is also what unused memory holds.
  std::pair<Tokens, Finish> commit(const Tokens& drafts, const Tokens& picked, int room = 10,
                                   bool ignore_eos = false) {
    Part part = decoding(Tokens(5, 1));
    part.sampling.ignore_eos = ignore_eos;
    for (const Token draft : drafts) part.tree.add_child(part.tree.size - 1, draft, 0);
    Stage stage(backend(), 1, 64);
    stage.sequences.eos_tokens = stage.arena.copy_of(Tokens{2, 0});
    const Batch batch = stage.lay_out({part}, 3);
    std::vector<Sequence> slots = download(backend(), stage.sequences.slots);
    slots[0].max_length = 5 + room;
    upload(backend(), stage.sequences.slots, slots);
    std::vector<SampledToken> samples;
    for (const Token token : picked) samples.push_back({token, -1.5F});
    const DeviceSpan<Outcome> outcomes = stage.arena.span<Outcome>(1);
    backend().enqueue(
        AcceptTokensOp{stage.sequences, batch.runs, stage.trees, stage.arena.copy_of(samples), outcomes});

    const Outcome outcome = download(backend(), outcomes)[0];
    const Sequence after = download(backend(), stage.sequences.slots)[0];
    EXPECT_EQ(std::pair(after.length, after.cached), std::pair(5 + outcome.count, 4 + outcome.count));
    Tokens tokens;
    for (const SampledToken& pick : std::span(outcome.samples, outcome.count)) {
      EXPECT_EQ(pick.logprob, -1.5F);
      tokens.push_back(pick.token);
    }
    return {tokens, outcome.finish};
  }
};

TEST_P(Committing, AChainGivesTheTargetsTokensUpToTheFirstMiss) {
  EXPECT_EQ(commit({5, 6, 7}, {5, 6, 9, 4}).first, (Tokens{5, 6, 9}));
  EXPECT_EQ(commit({5, 6, 7}, {8, 6, 7, 4}).first, (Tokens{8}));
  EXPECT_EQ(commit({5, 6, 7}, {5, 6, 7, 4}).first, (Tokens{5, 6, 7, 4}));
}

TEST_P(Committing, TheLimitCutsFirstAndThenAnEndTokenInsideIt) {
  EXPECT_EQ(commit({7, 2}, {7, 2, 9}), std::pair(Tokens{7, 2}, Finish::kStop));
  EXPECT_EQ(commit({7, 2}, {7, 2, 9}, 10, true), std::pair(Tokens{7, 2, 9}, Finish::kNone));
  EXPECT_EQ(commit({7, 8}, {7, 8, 2}, 2), std::pair(Tokens{7, 8}, Finish::kLength));
  EXPECT_EQ(commit({7, 2}, {7, 2, 9}, 2), std::pair(Tokens{7, 2}, Finish::kStop));
  EXPECT_EQ(commit({3, 3}, {7, 2, 0}), std::pair(Tokens{7}, Finish::kNone));
}

// The host planned this round before it knew that the one before would accept a draft.
TEST_P(Committing, TheNextRoundIsLaidOutFromTheDevicesOwnLengthsAndItsPaddingNamesNoCell) {
  Part part = decoding(Tokens(15, 1));
  part.tree.add_child(part.tree.add_child(0, 11, 0), 3, 0);
  Stage stage(backend(), 2, 64);
  const Batch batch = stage.lay_out({prefilling(Tokens(9), 0, 4), part});
  const DeviceSpan<Outcome> outcomes = stage.arena.span<Outcome>(2);
  backend().enqueue(AcceptTokensOp{stage.sequences, batch.runs, stage.trees,
                                   stage.arena.copy_of(std::vector<SampledToken>{{11}, {12}, {4}}),
                                   outcomes});

  // The batch also shrinks, so the request moves to the first turn, and the rest keeps stale rows.
  upload(backend(), stage.seqs, std::vector<SequencePlan>{{.slot = 1}, {}});
  DraftTree tree{};
  tree.plant(12, kMaxNodes, kMaxNodes);
  tree.add_child(tree.add_child(0, 5, 0), 6, 0);
  upload(backend(), stage.trees, std::vector{tree});
  const DeviceSpan<BatchTotals> totals = stage.arena.span<BatchTotals>(1);
  backend().enqueue(CountRowsOp{stage.sequences, stage.seqs, stage.trees, batch.runs});
  backend().enqueue(PlaceRowsOp{batch.runs, totals});
  backend().enqueue(BuildBatchOp{stage.sequences, stage.trees, totals, batch});
  const std::vector<Row> rows = download(backend(), batch.rows);
  const int second_block = download(backend(), stage.sequences.blocks[1])[1];
  for (int i = 0; i < 3; ++i)
    EXPECT_EQ(std::pair(rows[i].position, rows[i].cell), std::pair(16 + i, second_block * kBlockTokens + i));
  EXPECT_EQ(rows[0].token, 12);
  for (int i = 3; i < 7; ++i) EXPECT_EQ(std::pair(rows[i].run, rows[i].cell), std::pair(-1, -1));
}

FORERUN_TEST_ON(Committing, all_backends());

}  // namespace
}  // namespace forerun
