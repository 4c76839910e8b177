#pragma once

#include <random>
#include <vector>

#include "backend/arena.h"

namespace forerun {

// What a test wants of one slot in a round.
struct Part {
  std::vector<Token> tokens;  // all that are known
  int cached = 0;
  int prompt_rows = 0;  // 0 to verify `tree`
  DraftTree tree{};
  Sampling sampling;
  int prompt_length = 0;
  std::vector<TokenBias> biases;
};

// A part that verifies a tree of the root alone, with room to grow.
Part decoding(std::vector<Token> tokens);
Part prefilling(std::vector<Token> tokens, int cached, int rows);

// Any shape, from a bush to a chain with long branches, and tokens below `vocabulary`.
void grow_randomly(DraftTree& tree, int nodes, int vocabulary, std::mt19937& random);
std::vector<Token> random_tokens(int count, int vocabulary, std::mt19937& random);

// The tables that ops work on, for testing one op at a time. Part i has slot i, and the slots' blocks are
// shuffled.
class Stage {
 public:
  Stage(Backend& backend, int slots, int max_length);

  // Runs the layout rules, with `padding` rows more than are in use.
  Batch lay_out(const std::vector<Part>& parts, int padding = 0);

  Backend& backend;
  Arena arena;
  int blocks;
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<DraftControl> control;
};

}  // namespace forerun
