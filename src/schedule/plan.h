#pragma once

#include <cstdint>
#include <vector>

#include "step/batch.h"
#include "step/tree_shape.h"

namespace forerun {

// How many rows the trees of a round may have, their roots included. Each request gets an equal share.
struct DraftBudget {
  int max_nodes = 1;   // for one request
  int max_rows = 0;    // for all
  int cheap_rows = 0;  // for all; see Turn::cheap_nodes
  float cheap_chance = 0;
  int usual_nodes = kMaxNodes;  // for a request without a static tree, if that is less than max_nodes
};

struct Limits {
  int max_batch = 0;
  int max_length = 0;
  int prompt_chunk = 0;
  int blocks = 0;
  DraftBudget drafts;

  int max_tree_rows() const {
    return greater(max_batch, lesser(max_batch * drafts.max_nodes, drafts.max_rows));
  }
  // A tree's nodes lie side by side, so their indices can pass the last position.
  int blocks_per_sequence() const { return ceil_div(max_length + drafts.max_nodes, kBlockTokens); }
};

using JobId = std::int64_t;

// A request, in tokens.
struct Job {
  std::vector<Token> tokens;  // the prompt, then the output that the host has confirmed
  int prompt_length = 0;
  int max_length = 0;
  Sampling sampling;
  std::vector<TokenBias> biases;
  TreeShape tree;
};

struct Admission {
  JobId id;
  int slot;
  const Job* job;  // valid until the scheduler's next call
};

struct StepPlan {
  std::vector<Admission> admissions;
  std::vector<BlockGrant> grants;
  std::vector<Turn> turns;
  std::vector<std::int64_t> tickets;  // for each turn, the admission that it belongs to
  int max_rows = 0;
  int max_logit_rows = 0;
  bool has_prompts = false;
  TreeBounds trees;
};

}  // namespace forerun
