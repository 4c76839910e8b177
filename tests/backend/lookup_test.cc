#include <algorithm>
#include <set>

#include "backend/conformance.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

using Paths = std::set<std::vector<Token>>;

// Returns each part's draft tree as its set of root-to-leaf paths, without the root.
std::vector<Paths> propose(Backend& backend, const std::vector<Part>& parts, Token placeholder = -1) {
  const auto longest =
      std::ranges::max(parts, {}, [](const Part& part) { return part.tokens.size(); }).tokens.size();
  Stage stage(backend, static_cast<int>(parts.size()), static_cast<int>(longest));
  stage.lay_out(parts);
  stage.sequences.placeholder = placeholder;
  backend.enqueue(LookupOp{stage.sequences, stage.seqs, stage.trees, stage.control});
  std::vector<Paths> proposals;
  for (const DraftTree& tree : download(backend, stage.trees)) {
    std::vector<std::vector<Token>> paths(tree.size);
    Paths& leaves = proposals.emplace_back();
    for (int node = 1; node < tree.size; ++node) {
      paths[node] = paths[tree.parent[node]];
      leaves.erase(paths[node]);
      paths[node].push_back(tree.token[node]);
      EXPECT_TRUE(leaves.insert(paths[node]).second);
      EXPECT_LT(tree.score[node], tree.score[tree.parent[node]]);
    }
  }
  return proposals;
}

Part limited(std::vector<Token> tokens, int nodes, int depth) {
  Part part = decoding(std::move(tokens));
  part.tree.reset(part.tokens.back(), nodes, depth);
  return part;
}

}  // namespace

FORERUN_CONFORMANCE_TEST(LookupOp, GuessesWhatFollowedTheSameTokens) {
  const auto guesses = [&](const Part& part) { return propose(backend(), {part})[0]; };
  const std::vector<Token> copy{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 1, 2, 3, 4, 5, 6};
  EXPECT_EQ(guesses(limited(copy, 4, 63)), (Paths{{7, 8, 9}}));
  EXPECT_EQ(guesses(limited(copy, 64, 2)), (Paths{{7, 8}}));
  EXPECT_EQ(propose(backend(), {limited(copy, 64, 63)}, /*placeholder=*/9)[0], (Paths{{7, 8}}));
  EXPECT_EQ(guesses(limited(copy, 64, 0)), Paths());
  EXPECT_EQ(guesses(limited({1, 2, 3, 4}, 64, 63)), Paths());
  EXPECT_EQ(guesses(limited({5}, 64, 63)), Paths());
  // Two earlier matches give two branches.
  EXPECT_EQ(guesses(limited({1, 2, 3, 4, 50, 51, 1, 2, 3, 4, 60, 61, 1, 2, 3, 4}, 64, 2)),
            (Paths{{50, 51}, {60, 61}}));
  // A repeating pattern is continued past the end of the text.
  EXPECT_EQ(guesses(limited({1, 2, 1, 2, 1, 2, 1, 2, 1, 2}, 64, 5)), (Paths{{1, 2, 1, 2, 1}}));
}

TEST_P(LookupOpTest, AgreesWithSortingAllMatches) {
  std::mt19937 random(1);
  std::vector<Part> parts;
  for (int i = 0; i < 60; ++i) {
    std::vector<Token> tokens = random_tokens(1 + static_cast<int>(random() % 1400), 2 + i % 7, random);
    const std::vector<Token> start(tokens.begin(),
                                   tokens.begin() + std::min<std::ptrdiff_t>(std::ssize(tokens), i % 2 * i));
    tokens.insert(tokens.end(), start.begin(), start.end());
    parts.push_back(limited(tokens, 4 + i, 1 + static_cast<int>(random() % 63)));
  }
  const std::vector<Paths> proposals = propose(backend(), parts);
  EXPECT_EQ(proposals, propose(*reference_, parts));
  EXPECT_GT(std::ranges::count_if(proposals, [](const Paths& paths) { return paths.size() > 1; }), 5);
}

TEST_P(LookupOpTest, FindsTextFromBeforeItsWindow) {
  std::mt19937 random(2);
  std::vector<Part> parts;
  std::vector<Paths> expected;
  // The copy's source lies far back, and on both sides of the window's edge.
  for (const int distance : {3 * kLookupWindow, kLookupWindow + 1, kLookupWindow, kLookupWindow - 1}) {
    for (const int copied : {4, 9, 40}) {
      std::vector<Token> tokens = random_tokens(distance + 100 - copied, 1 << 20, random);
      for (int i = 100 - copied; i < 100; ++i) tokens.push_back(tokens[i]);
      parts.push_back(limited(tokens, 3, 63));
      expected.push_back({{tokens[100], tokens[101]}});
    }
  }
  EXPECT_EQ(propose(backend(), parts), expected);
  EXPECT_EQ(propose(*reference_, parts), expected);
}

}  // namespace forerun
