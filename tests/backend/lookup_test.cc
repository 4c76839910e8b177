#include <algorithm>
#include <set>

#include "support/backends.h"
#include "support/buffers.h"
#include "support/stage.h"

namespace forerun {
namespace {

using Paths = std::set<std::vector<Token>>;

// For each part, the guesses on the way to each leaf.
std::vector<Paths> propose(Backend& backend, const std::vector<Part>& parts) {
  Stage stage(backend, static_cast<int>(parts.size()), 1500);
  stage.lay_out(parts);
  backend.lookup({stage.sequences, stage.turns, stage.trees, stage.steering});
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
  part.tree.plant(part.tokens.back(), nodes, depth);
  return part;
}

using Lookup = OnEachBackend;

TEST_P(Lookup, GuessesWhatFollowedTheSameTokens) {
  const auto guesses = [&](const Part& part) { return propose(backend(), {part})[0]; };
  const std::vector<Token> copy{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 1, 2, 3, 4, 5, 6};
  EXPECT_EQ(guesses(limited(copy, 4, 63)), (Paths{{7, 8, 9}}));
  EXPECT_EQ(guesses(limited(copy, 64, 2)), (Paths{{7, 8}}));
  EXPECT_EQ(guesses(limited(copy, 64, 0)), Paths());
  EXPECT_EQ(guesses(limited({1, 2, 3, 4}, 64, 63)), Paths());
  EXPECT_EQ(guesses(limited({5}, 64, 63)), Paths());
  // Two earlier places give two branches.
  EXPECT_EQ(guesses(limited({1, 2, 3, 4, 50, 51, 1, 2, 3, 4, 60, 61, 1, 2, 3, 4}, 64, 2)),
            (Paths{{50, 51}, {60, 61}}));
  // A loop goes on past the end of the text.
  EXPECT_EQ(guesses(limited({1, 2, 1, 2, 1, 2, 1, 2, 1, 2}, 64, 5)), (Paths{{1, 2, 1, 2, 1}}));
}

TEST_P(Lookup, AgreesWithSortingAllMatches) {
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

FORERUN_TEST_ON(Lookup, fast_backends());

}  // namespace
}  // namespace forerun
