#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "state/batch.h"
#include "state/draft_profile.h"
#include "state/tree_shape.h"

namespace forerun {

constexpr int kDynamicWidth = 8;  // the most nodes that a neural drafter runs for a dynamic tree at a level

// The size of the graph that serves `count` turns or rows on a queued back end.
constexpr int bucket(int count) {
  if (count <= 2) return count;
  return round_up(count, count <= 4 ? 4 : count <= 64 ? 8 : count <= 256 ? 32 : 128);
}

// What the controller guesses costs from, until it has measured them.
struct CostHints {
  bool runs_ahead = false;
  int cheap_rows = 1;
  // For a token of context: the bytes of its KV over those of the weights, and the same for a row's
  // arithmetic.
  double keys = 0;
  double scores = 0;
  // More rows touch more experts. `expert` is the bytes of one, in all layers, over those that one row reads.
  int experts = 0;
  int top_k = 0;
  double expert = 0;
};

// How many rows the trees of a round may have, their roots included.
struct DraftBudget {
  int max_nodes = 1;            // for one request
  int max_rows = 0;             // for all
  int usual_nodes = kMaxNodes;  // for a request without a static tree, if that is less than max_nodes
  DraftProfile drafter;
  // With these, the controller sizes each round. Without, each request gets an equal share of the rows.
  std::optional<CostHints> hints;
};

struct Limits {
  int max_batch = 0;
  int max_length = 0;
  int prompt_chunk = 0;
  int blocks = 0;
  DraftBudget drafts;
  int idle_blocks = 0;        // the most that are kept for later requests; 0 turns the prefix cache off
  int snapshots = 0;          // of recurrent states, for the prefix cache
  int suppressed_tokens = 0;  // a job has a bias for each, beside the request's own

  int max_tree_rows() const {
    return greater(max_batch, lesser(max_batch * drafts.max_nodes, drafts.max_rows));
  }
  // For the ends of prompts, and the rows of those that are scored.
  int prompt_logit_rows() const { return lesser(greater(max_batch, 64), prompt_chunk); }
  // A tree's nodes lie side by side, so their indices can pass the last position.
  int blocks_per_sequence() const {
    return ceil_div(max_length + greater(drafts.max_nodes, drafts.drafter.scratch_cells), kBlockTokens);
  }
  // So that no request ever waits for one.
  int ample_blocks() const { return max_batch * (blocks_per_sequence() + 1); }

  // For the layers whose KV expires. No request ever waits for one, with two rounds in flight, and what is
  // left serves the prefix cache.
  int window_blocks(int window) const {
    constexpr int kSpareTokens = 4096;
    const std::int64_t of_slot =
        ceil_div(window + 2 * greater(drafts.max_nodes, drafts.drafter.scratch_cells), kBlockTokens) + 3;
    return window == 0
               ? 0
               : static_cast<int>(lesser<std::int64_t>(
                     max_batch * of_slot + ceil_div(2 * prompt_chunk + kSpareTokens, kBlockTokens), blocks));
  }
};

// What a model keeps beside the KV of all its tokens.
struct CacheKinds {
  int window = 0;  // of the layers whose KV expires
  bool is_recurrent = false;
};

using JobId = std::int64_t;

// A request, in tokens.
struct TokenizedRequest {
  std::vector<Token> tokens;  // the prompt, then the output that the host has confirmed
  int prompt_length = 0;
  int max_length = 0;
  Sampling sampling;
  std::vector<TokenBias> biases;
  TreeShape tree;
  int max_nodes = kMaxNodes;  // the request's own cap
  std::vector<Token> stop_tokens;
  std::vector<Token> prediction;
  bool scores_prompt = false;
  int history = 0;         // the prompt's tokens before its last turn, if it is a conversation
  std::string cache_salt;  // the prefix cache keeps jobs with different ones apart
};

struct Admission {
  JobId id;
  int slot;
  const TokenizedRequest* job;  // valid until the scheduler's next call
  int cached;                   // its first tokens, whose KV the prefix cache had
  int snapshot = -1;            // of the recurrent state after them
  std::array<SnapshotPoint, kMaxSnapshotPoints> snapshot_points;
};

// What a round has to do, before its trees are sized.
struct Load {
  int seqs = 0;        // that decode
  int drafting = 0;    // those of them that may have a dynamic tree
  int prompts = 0;     // running requests that do not decode yet
  int other_rows = 0;  // of prompts and static trees
  double context = 0;  // the mean over the turns
  // Means over those that may draft.
  double lag = 0;   // the tokens that a neural drafter would have to read first
  double left = 0;  // the most tokens that are still to come
  double trust = 0;
  bool is_closed = false;  // no request waits for the place of one that ends
};

// For a round's dynamic trees.
struct Sizing {
  int nodes = 1;          // the most for one turn
  int draft_rows = 0;     // the most for all, without their roots
  int neural_seqs = 0;    // the most that the neural drafter works on
  float least_trust = 0;  // of those
  int depth = 0;          // these three as in TreeBounds
  int width = 0;
  float expand_chance = 0;
  bool is_probe = false;  // of a neural drafter that does not pay
};

struct StepPlan {
  std::vector<Admission> admissions;
  std::vector<BlockGrant> grants;
  std::vector<BlockGrant> window_grants;
  std::vector<SequencePlan> seqs;
  std::vector<std::int64_t> admission_ids;  // for each turn, the admission that it belongs to
  int max_rows = 0;
  int max_logit_rows = 0;
  bool has_prompts = false;
  bool has_masks = false;
  bool has_scores = false;
  TreeBounds trees;
  Load load;
  int draft_rows = 0;  // see Steering
  DraftControl control{};
  // Where the host sees the trees before they are verified: the tokens that so many draft rows must promise.
  std::vector<double> row_prices;
  int lag = 0;  // tokens that the neural drafter must read first
  bool is_probe = false;
};

}  // namespace forerun
