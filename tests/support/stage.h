#pragma once

#include <random>
#include <vector>

#include "backend/arena.h"

namespace forerun {

// One sequence's part of a test batch: a prompt chunk, or a draft tree to verify.
struct Part {
  std::vector<Token> tokens;  // the prompt and the output so far
  int cached = 0;
  int prefill_rows = 0;  // 0 to verify `tree`
  DraftTree tree{};
  Sampling sampling;
  int prompt_length = 0;
  std::vector<TokenBias> biases;
  bool scores_prompt = false;  // the prompt's log-probabilities are wanted
};

// A decode step. Its tree has only the root, and room for drafts.
Part decoding(std::vector<Token> tokens);
Part prefilling(std::vector<Token> tokens, int cached, int rows);

// Grows `tree` to `nodes` nodes, in a random shape from bushy to nearly a chain.
void grow_randomly(DraftTree& tree, int nodes, int vocabulary, std::mt19937& random);
std::vector<Token> random_tokens(int count, int vocabulary, std::mt19937& random);

// Returns `tokens`, followed by the drafts on the path from the root to `node`.
std::vector<Token> with_path(std::vector<Token> tokens, const DraftTree& tree, int node);

// The outcome of a verification that accepted the path from the root to `node`.
Outcome accepting(const DraftTree& tree, int node);

// The device-side state of a round, for testing one op without an engine. Part i has slot i, and the block
// tables are shuffled.
class Stage {
 public:
  Stage(Backend& backend, int slots, int max_length);

  // Uploads the parts and builds their batch, followed by `padding` unused rows.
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
