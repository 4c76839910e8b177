#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "backend/conformance.h"
#include "base/random.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

// Gives each sequence's root a row, and returns the op for the levels that follow.
ExpandTreeOp start_expansion(Stage& stage, int width, int guesses_per_row) {
  Arena& arena = stage.arena;
  const int seqs = stage.seqs.size;
  const int rows = seqs * width;
  const ExpandTreeOp op{.seqs = stage.seqs,
                        .trees = stage.trees,
                        .shapes = arena.span<TreeShape>(seqs),
                        .expansions = arena.span<Expansion>(seqs),
                        .control = stage.control,
                        .drafts = arena.table<DraftToken>(rows, guesses_per_row),
                        .batch = {arena.span<SequenceRows>(seqs),
                                  arena.span<Row>(rows),
                                  arena.table<int>(rows, kNearKeys),
                                  {},
                                  stage.sequences.blocks},
                        .sources = arena.span<int>(rows),
                        .next_rows = arena.span<int>(1)};
  stage.backend.enqueue(
      StartExpansionOp{stage.sequences, op.seqs, op.trees, op.expansions, 0, 0, op.batch, op.sources});
  return op;
}

// A stand-in drafter, whose guesses depend only on the last token. No two nodes of a tree share a token.
std::vector<DraftToken> three_guesses_after(Token token) {
  std::vector<DraftToken> guesses;
  float left = 1;
  for (Token next = 4 * token + 1; next < 4 * token + 4; ++next) {
    guesses.push_back({next, left * (0.5F + 0.4F * random_fraction(1, next))});
    left -= guesses.back().chance;
  }
  return guesses;
}

// The reference shares ExpandTreeOp's code, so the oracle is this beam search, which sorts at each level.
struct BeamSearch {
  struct Node {
    Token token;
    float score = 1;
    int depth = 0;
  };

  int max_size;
  std::vector<Node> nodes;
  std::vector<Node> frontier = nodes;
  int cells = max_size;  // each frontier node takes a KV cell

  void expand(int depth, int width) {
    for (const Node& parent : std::exchange(frontier, {})) {
      for (const DraftToken& guess : three_guesses_after(parent.token))
        nodes.push_back({guess.token, parent.score * guess.chance, depth});
    }
    std::ranges::sort(nodes, std::greater(), &Node::score);
    if (std::ssize(nodes) > max_size) nodes.resize(max_size);
    // The last node of a full tree is not expanded, since none of its children could stay.
    for (int i = 0; i < std::ssize(nodes) && i < max_size - 1; ++i) {
      if (nodes[i].depth != depth || std::ssize(frontier) == width || cells == 0) continue;
      frontier.push_back(nodes[i]);
      --cells;
    }
  }
};

}  // namespace

// A worked example with width 2, depth 3 and room for 6 drafts. Deeper nodes push D out of the tree, and I
// outranks G although it is under the less likely first token.
FORERUN_CONFORMANCE_TEST(ExpandTreeOp, KeepsTheLikeliestNodesOfAllLevels) {
  const std::map<Token, std::vector<DraftToken>> after{{0, {{'A', .6F}, {'B', .3F}}},
                                                       {'A', {{'C', .7F}, {'D', .2F}}},
                                                       {'B', {{'E', .8F}, {'F', .1F}}},
                                                       {'C', {{'G', .5F}, {'H', .4F}}},
                                                       {'E', {{'I', .9F}, {'J', .05F}}}};
  Stage stage(backend(), 1, 64);
  Part part = decoding({9, 0});
  part.tree.reset(0, 7, 63);
  stage.lay_out({part});

  ExpandTreeOp op = start_expansion(stage, 2, 2);
  std::string ran;
  for (op.depth = 1; op.depth <= 3; ++op.depth) {
    const std::vector<Row> rows = download(backend(), op.batch.rows.first(op.depth == 1 ? 1 : 2));
    for (int row = 0; row < std::ssize(rows); ++row) {
      upload(backend(), op.drafts[row], after.at(rows[row].token));
      if (op.depth > 1) ran += static_cast<char>(rows[row].token);
    }
    op.width = op.depth < 3 ? 2 : 0;
    backend().enqueue(op);
    EXPECT_EQ(download(backend(), op.next_rows)[0], op.width);
  }
  const DraftTree tree = download(backend(), stage.trees)[0];
  EXPECT_EQ(ran, "ABCE");
  EXPECT_EQ(std::string(tree.token + 1, tree.token + tree.size), "ACBEIG");
  EXPECT_EQ(std::vector<int>(tree.parent, tree.parent + tree.size), (std::vector{-1, 0, 1, 0, 3, 4, 2}));
  EXPECT_NEAR(std::reduce(tree.score, tree.score + tree.size), 2.986, 1e-6);
}

// Lookup drafted the chain A, B, C. The neural drafter gives A a higher probability, which raises the scores
// of B and C above that of its own second guess, D.
TEST_P(ExpandTreeOpTest, AGuessThatLookupFoundLiftsItsBranch) {
  Stage stage(backend(), 1, 64);
  Part part = decoding({9, 0});
  part.tree.reset(0, 4, 63);
  for (int node = 0; node < 3; ++node)
    part.tree.add_child(node, 'A' + node, 0.2F / static_cast<float>(1 << node),
                        {DraftConfidence::of(node == 0 ? 0.2F : 0.5F), 0});
  const Batch batch = stage.lay_out({part});
  const ExpandTreeOp op{.seqs = stage.seqs,
                        .trees = stage.trees,
                        .expansions = stage.arena.span<Expansion>(1),
                        .control = stage.control,
                        .drafts = stage.arena.table<DraftToken>(1, 2),
                        .depth = 1,
                        .batch = batch,
                        .sources = stage.arena.span<int>(1),
                        .next_rows = stage.arena.span<int>(1)};
  backend().enqueue(
      StartExpansionOp{stage.sequences, op.seqs, op.trees, op.expansions, 0, 0, batch, op.sources});
  upload(backend(), op.drafts[0], {{'A', 0.8F}, {'D', 0.15F}});
  backend().enqueue(op);
  const DraftTree tree = download(backend(), stage.trees)[0];
  EXPECT_EQ(std::string(tree.token + 1, tree.token + tree.size), "ABC");
  EXPECT_NEAR(tree.score[3], 0.2F, 1e-6);
}

TEST_P(ExpandTreeOpTest, AgreesWithABeamSearchInABatchOfUnequalTrees) {
  constexpr int kWidth = 5;
  constexpr int kDepth = 6;
  std::vector<Part> parts;
  std::vector<BeamSearch> searches;
  for (const int nodes : {13, 1, kMaxNodes, 2, 7, 33, 3}) {
    parts.push_back(decoding(std::vector<Token>(14, nodes)));
    parts.back().tree.reset(nodes, nodes, kDepth);
    searches.push_back({nodes, {{nodes}}});
  }
  Stage stage(backend(), static_cast<int>(parts.size()), 14);
  stage.lay_out(parts);
  ExpandTreeOp op = start_expansion(stage, kWidth, 3);
  std::vector<Row> rows = download(backend(), op.batch.rows);
  for (op.depth = 1; op.depth <= kDepth; ++op.depth) {
    for (int row = 0; row < std::ssize(rows); ++row)
      upload(backend(), op.drafts[row], three_guesses_after(rows[row].token));
    op.width = op.depth < kDepth ? kWidth : 0;
    backend().enqueue(op);

    const std::vector<Row> parents = std::exchange(rows, download(backend(), op.batch.rows));
    const std::vector<int> sources = download(backend(), op.sources);
    const std::vector<SequenceRows> runs = download(backend(), op.batch.runs);
    const std::vector<DraftTree> trees = download(backend(), op.trees);
    int next_rows = 0;
    for (int seq = 0; seq < op.seqs.size; ++seq) {
      SCOPED_TRACE(testing::Message() << "depth " << op.depth << ", sequence " << seq);
      BeamSearch& search = searches[seq];
      search.expand(op.depth, op.width);
      const DraftTree& tree = trees[seq];
      ASSERT_EQ(tree.size, std::ssize(search.nodes));
      for (int node = 1; node < tree.size; ++node) {
        EXPECT_EQ(tree.token[node], search.nodes[node].token);
        EXPECT_EQ(tree.token[tree.parent[node]], tree.token[node] / 4);
        EXPECT_FLOAT_EQ(tree.score[node], search.nodes[node].score);
      }
      ASSERT_EQ(runs[seq].rows, std::ssize(search.frontier));
      for (int row = next_rows; const BeamSearch::Node& node : search.frontier) {
        EXPECT_EQ(std::pair(rows[row].token, rows[row].run), std::pair(node.token, seq));
        EXPECT_EQ(parents[sources[row++]].token, node.token / 4);
      }
      next_rows += backend().traits().runs_ahead() ? op.width : runs[seq].rows;
    }
    EXPECT_EQ(download(backend(), op.next_rows)[0], next_rows);
  }
}

}  // namespace forerun
