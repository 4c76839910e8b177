// From sampling to the next round: accepting drafts, and passing the accepted rows to a drafter.
#include "support/backends.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

using Tokens = std::vector<Token>;

class Accept : public OnEachBackend {
 protected:
  // Verifies a chain of `drafts` after five tokens, with `room` for so many more. The EOS tokens are 2 and 0.
  // Unused memory also holds 0, so reading it would show as a stop.
  std::pair<Tokens, Finish> commit(const Tokens& drafts, const Tokens& sampled, int room = 10,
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
    for (const Token token : sampled) samples.push_back({token, -1.5F});
    const DeviceSpan<Outcome> outcomes = stage.arena.span<Outcome>(1);
    backend().enqueue(
        AcceptTokensOp{stage.sequences, batch.runs, stage.trees, stage.arena.copy_of(samples), outcomes});

    const Outcome outcome = download(backend(), outcomes)[0];
    const Sequence after = download(backend(), stage.sequences.slots)[0];
    EXPECT_EQ(std::pair(after.length, after.cached), std::pair(5 + outcome.count, 4 + outcome.count));
    Tokens tokens;
    for (const SampledToken& sample : std::span(outcome.samples, outcome.count)) {
      EXPECT_EQ(sample.logprob, -1.5F);
      tokens.push_back(sample.token);
    }
    return {tokens, outcome.finish};
  }
};

TEST_P(Accept, AChainGivesTheTargetsTokensUpToTheFirstMiss) {
  EXPECT_EQ(commit({5, 6, 7}, {5, 6, 9, 4}).first, (Tokens{5, 6, 9}));
  EXPECT_EQ(commit({5, 6, 7}, {8, 6, 7, 4}).first, (Tokens{8}));
  EXPECT_EQ(commit({5, 6, 7}, {5, 6, 7, 4}).first, (Tokens{5, 6, 7, 4}));
}

TEST_P(Accept, AnEosCountsOnlyWithinTheLengthLimit) {
  EXPECT_EQ(commit({7, 2}, {7, 2, 9}), std::pair(Tokens{7, 2}, Finish::kStop));
  EXPECT_EQ(commit({7, 2}, {7, 2, 9}, 10, true), std::pair(Tokens{7, 2, 9}, Finish::kNone));
  EXPECT_EQ(commit({7, 8}, {7, 8, 2}, 2), std::pair(Tokens{7, 8}, Finish::kLength));
  EXPECT_EQ(commit({7, 2}, {7, 2, 9}, 2), std::pair(Tokens{7, 2}, Finish::kStop));
  EXPECT_EQ(commit({3, 3}, {7, 2, 0}), std::pair(Tokens{7}, Finish::kNone));
}

// The host plans a round before it knows how many drafts the previous round accepted.
TEST_P(Accept, TheNextRoundIsLaidOutFromTheDevicesOwnLengthsAndItsPaddingNamesNoCell) {
  Part part = decoding(Tokens(15, 1));
  part.tree.add_child(part.tree.add_child(0, 11, 0), 3, 0);
  Stage stage(backend(), 2, 64);
  const Batch batch = stage.lay_out({prefilling(Tokens(9), 0, 4), part});
  const DeviceSpan<Outcome> outcomes = stage.arena.span<Outcome>(2);
  backend().enqueue(AcceptTokensOp{stage.sequences, batch.runs, stage.trees,
                                   stage.arena.copy_of(std::vector<SampledToken>{{11}, {12}, {4}}),
                                   outcomes});

  // The batch also shrinks: the request becomes its first sequence, and stale rows must become padding.
  upload(backend(), stage.seqs, std::vector<SequencePlan>{{.slot = 1}, {}});
  DraftTree tree{};
  tree.reset(12, kMaxNodes, kMaxNodes);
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

TEST_P(Accept, StopsAtAnAcceptedEosOnly) {
  Part part = decoding({10, 11});
  const Token eos = 99;
  part.tree.add_child(0, eos, 0);  // drafted, but not sampled
  part.tree.add_child(part.tree.add_child(part.tree.add_child(0, 20, 0), eos, 0), 21, 0);
  for (const bool ignore_eos : {false, true}) {
    part.sampling.ignore_eos = ignore_eos;
    Stage stage(backend(), 1, 64);
    stage.sequences.eos_tokens = stage.arena.copy_of(std::vector<Token>{98, eos});
    const Batch batch = stage.lay_out({part});
    const DeviceSpan<Outcome> outcomes = stage.arena.span<Outcome>(1);
    const DeviceSpan<SampledToken> samples =
        stage.arena.copy_of(std::vector<SampledToken>{{20, -1}, {0, -2}, {eos, -3}, {21, -4}, {30, -5}});
    backend().enqueue(AcceptTokensOp{stage.sequences, batch.runs, stage.trees, samples, outcomes});

    const Outcome outcome = download(backend(), outcomes)[0];
    const Sequence sequence = download(backend(), stage.sequences.slots)[0];
    const auto expected =
        ignore_eos ? std::vector<Token>{10, 11, 20, eos, 21, 30} : std::vector<Token>{10, 11, 20, eos};
    EXPECT_EQ(download(backend(), stage.sequences.tokens[0].first(sequence.length)), expected);
    EXPECT_EQ(sequence.cached, sequence.length - 1);
    EXPECT_EQ(outcome.finish, ignore_eos ? Finish::kNone : Finish::kStop);
    EXPECT_EQ(outcome.count, sequence.length - 2);
    EXPECT_EQ(outcome.samples[1].logprob, -3);
    EXPECT_EQ(outcome.drafts.verified, 4);
  }
}

// The batch in which a drafter catches up on the accepted tokens. Each list has one entry per row.
struct CatchUp {
  std::vector<int> tokens;
  std::vector<int> positions;
  std::vector<int> sources;
  std::vector<int> slots;
};

CatchUp catch_up(Stage& stage, const Batch& verified, DeviceSpan<Outcome> outcomes, int rows) {
  Arena& arena = stage.arena;
  Backend& backend = stage.backend;
  const int runs = verified.runs.size;
  const Batch batch{arena.span<SequenceRows>(runs),
                    arena.span<Row>(rows),
                    arena.table<int>(rows, kNearKeys),
                    {},
                    verified.blocks};
  const auto totals = arena.span<BatchTotals>(1);
  const MapAcceptedRowsOp map_rows{verified.runs, outcomes, batch, arena.span<int>(rows),
                                   arena.span<int>(rows)};
  ++stage.sequences.tokens.data;
  backend.enqueue(CountAcceptedRowsOp{verified.runs, outcomes, batch.runs});
  backend.enqueue(PlaceRowsOp{batch.runs, totals});
  backend.enqueue(BuildBatchOp{stage.sequences, stage.trees, totals, batch});
  backend.enqueue(map_rows);
  CatchUp next{.sources = download(backend, map_rows.sources), .slots = download(backend, map_rows.slots)};
  for (const Row& row : download(backend, batch.rows)) {
    next.tokens.push_back(row.token);
    next.positions.push_back(row.position);
  }
  return next;
}

TEST_P(Accept, TheWalkTakesALaterBranchAndTheDrafterCatchesUpAlongIt) {
  Part part = decoding({9, 100});
  for (const auto& [parent, token] :
       {std::pair{0, 11}, {0, 12}, {0, 13}, {1, 21}, {1, 22}, {3, 23}, {4, 31}, {6, 32}})
    part.tree.add_child(parent, token, 1, {0, 9});
  part.tree.add_child(8, 41, 1);
  part.tree.size -= part.tree.trimmed = 1;
  Stage stage(backend(), 1, 64);
  Arena& arena = stage.arena;
  const Batch verified = stage.lay_out({part});
  const auto samples =
      arena.copy_of(std::vector<SampledToken>{{13}, {21}, {5}, {23}, {31}, {6}, {77}, {7}, {8}});
  const auto outcomes = arena.span<Outcome>(1);
  backend().enqueue(AcceptTokensOp{stage.sequences, verified.runs, stage.trees, samples, outcomes});
  EXPECT_EQ(download(backend(), stage.sequences.tokens[0].first(5)), (std::vector{9, 100, 13, 23, 77}));
  const DraftCounts counts = download(backend(), outcomes)[0].drafts;
  EXPECT_EQ(
      (std::vector<int>{counts.verified, counts.verified_depth, counts.proposed, counts.proposed_depth}),
      (std::vector{8, 3, 9, 4}));
  EXPECT_EQ(counts.first, FirstDraft::kRight);

  const CatchUp next = catch_up(stage, verified, outcomes, 3);
  EXPECT_EQ(next.tokens, (std::vector{13, 23, 77}));
  EXPECT_EQ(next.positions, (std::vector{1, 2, 3}));
  EXPECT_EQ(next.sources, (std::vector{0, 3, 6}));
}

// A partly accepted chain, a prompt chunk, a wholly accepted chain and a rejected one.
TEST_P(Accept, ADrafterCatchesUpOnTheCommittedRowsWithShiftedTokens) {
  const auto chain = [](int cached, Token root, int drafts) {
    Part part = decoding(std::vector(cached + 1, root));
    for (int node = 0; node < drafts; ++node) part.tree.add_child(node, root + node + 1, 1);
    return part;
  };
  Stage stage(backend(), 4, 64);
  const Batch verified = stage.lay_out(
      {chain(7, 10, 3), prefilling({20, 21, 22, 23, 24, 25}, 0, 5), chain(15, 30, 2), chain(30, 40, 3)});
  Arena& arena = stage.arena;
  const auto samples =
      arena.copy_of(std::vector<SampledToken>{{11}, {19}, {}, {}, {31}, {32}, {39}, {49}, {}, {}, {}});
  const auto outcomes = arena.span<Outcome>(4);
  backend().enqueue(AcceptTokensOp{stage.sequences, verified.runs, stage.trees, samples, outcomes});

  const CatchUp next = catch_up(stage, verified, outcomes, 11);
  EXPECT_EQ(next.tokens, (std::vector{11, 19, 21, 22, 23, 24, 25, 31, 32, 39, 49}));
  EXPECT_EQ(next.positions, (std::vector{7, 8, 0, 1, 2, 3, 4, 15, 16, 17, 30}));
  EXPECT_EQ(next.sources, (std::vector{0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 12}));
  EXPECT_EQ(next.slots, (std::vector{-1, 0, -1, -1, -1, -1, 1, -1, -1, 2, 3}));
}

FORERUN_TEST_ON(Accept, all_backends());

}  // namespace
}  // namespace forerun
