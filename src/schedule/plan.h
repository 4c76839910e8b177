#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "forerun/request.h"
#include "schedule/image_tiles.h"
#include "schedule/transfers.h"
#include "state/batch.h"
#include "state/draft_profile.h"
#include "state/tree_shape.h"

namespace forerun {

// The most nodes that a neural drafter expands at one level of a dynamic tree.
constexpr int kDynamicWidth = 8;

// Pads a count of sequences or rows to the size of a captured graph, on a back end that runs ahead.
constexpr int bucket(int count) {
  if (count <= 2) return count;
  return round_up(count, count <= 4 ? 4 : count <= 64 ? 8 : count <= 256 ? 32 : 128);
}

// A cost model's estimates come from these, until it has measurements.
struct CostHints {
  bool runs_ahead = false;
  int cheap_rows = 1;  // about this many rows share one pass over the weights at little extra cost
  // The cost of one token of context, relative to the weights: in bytes of KV, and in a row's arithmetic.
  double keys = 0;
  double scores = 0;
  // In an MoE model, more rows read more experts. `expert` is the bytes of one expert in all layers, relative
  // to the bytes that one row reads.
  int experts = 0;
  int top_k = 0;
  double expert = 0;
  bool skips_padding =
      false;  // padding rows are nearly free: they go to no expert, and experts take the time
};

// How many rows the trees of a round may have, their roots included.
struct DraftBudget {
  int max_nodes = 1;            // for one request
  int max_rows = 0;             // for all requests together
  int usual_nodes = kMaxNodes;  // a lower cap for requests without a static tree
  DraftProfile drafter;
  // With hints, the controller sizes each round. Otherwise each request gets an equal share of the rows.
  std::optional<CostHints> hints;
};

// All 0 for a model that reads only text.
struct ImageLimits {
  int tile_rows = 0;              // of the largest tile
  int cached_rows = 0;            // see TileCache
  bool is_bidirectional = false;  // a prefill chunk must not end inside a tile
  int slice_rows = 1 << 30;       // the tower reads about this many in the time of a usual prefill chunk
};

// The hidden states that a drafter reads, for the pipeline stages without that drafter. See AuxHiddenStates.
struct Taps {
  std::vector<int> layers;
  int cols = 0;
  bool keeps_streams = false;
};

struct Limits {
  int max_batch = 0;
  int max_length = 0;
  int prefill_chunk = 0;
  int blocks = 0;
  DraftBudget drafts;
  int idle_blocks = 0;                   // the most unused blocks in the prefix cache; 0 turns it off
  int snapshots = 0;                     // of recurrent states, for the prefix cache
  int suppressed_tokens = 0;             // each takes one more logit bias in every request
  std::optional<CostHints> chunk_hints;  // with hints, prefill chunks shrink so that streams keep flowing
  int usual_chunk = prefill_chunk;       // with hints, the sizer goes above this only while rounds stay short
  ImageLimits images;
  TierLimits tiers;
  std::size_t expert_cache_bytes = 0;  // of the GPU, for experts that are in host memory
  int stages = 1;                      // of the pipeline, which holds as many rounds
  Taps taps;
  int kv_shards = 1;  // see KvShard

  // The tokens in one of `blocks`.
  int block_tokens() const { return kBlockTokens * kv_shards; }
  // A chunk may run over, to the end of a tile.
  int max_prefill_rows() const { return prefill_chunk + (images.is_bidirectional ? images.tile_rows : 0); }
  // The most requests that decode in one round.
  int round_batch() const { return ceil_div(max_batch, stages); }
  int max_tree_rows() const {
    return greater(round_batch(), lesser(round_batch() * drafts.max_nodes, drafts.max_rows));
  }
  // Logit rows for prefill: one for the end of each prompt, or every row if it wants log-probabilities.
  int prefill_logit_rows() const { return lesser(greater(round_batch(), 64), prefill_chunk); }
  // A tree's nodes take consecutive KV cells, so this many may lie beyond max_length.
  int tree_cells() const { return greater(drafts.max_nodes, drafts.drafter.scratch_cells); }
  int blocks_per_sequence() const { return ceil_div(max_length + tree_cells(), block_tokens()); }
  // Enough KV blocks that no request ever waits for one.
  int ample_blocks() const { return max_batch * (blocks_per_sequence() + 1); }

  // KV blocks for sliding-window layers: enough that no request waits for one, with all rounds in flight.
  // Blocks beyond that hold cached prefixes.
  int window_blocks(int window) const {
    if (window == 0) return 0;
    constexpr int kSpareTokens = 4096;
    const std::int64_t per_slot = ceil_div(window + 2 * tree_cells(), block_tokens()) + 3;
    const int shared = ceil_div(greater(stages, 2) * max_prefill_rows() + kSpareTokens, block_tokens());
    return static_cast<int>(lesser<std::int64_t>(max_batch * per_slot + shared, blocks));
  }
};

// The kinds of state that a model keeps besides full-attention KV.
struct CacheKinds {
  int window = 0;  // of the sliding-window layers; 0 if there are none
  bool is_recurrent = false;
};

struct TokenizedRequest {
  std::vector<Token> tokens;  // the prompt, then the output that the host has confirmed
  int prompt_length = 0;
  int max_length = 0;
  Sampling sampling;
  std::vector<TokenBias> biases;
  TreeShape tree;
  int max_nodes = kMaxNodes;  // the request's own cap on its tree's size
  std::vector<Token> stop_tokens;
  std::vector<Token> prediction;
  bool scores_prompt = false;
  int history = 0;         // the prompt's tokens before its last turn, if it is a conversation
  std::string cache_salt;  // requests with different salts share no cached prefix
  PromptImages images;
};

struct Admission {
  RequestId id;
  int slot;
  const TokenizedRequest* request;  // valid until the scheduler's next call
  int cached;                       // leading tokens found in the prefix cache
  int snapshot = -1;                // the recurrent state after those tokens, or -1
  std::array<SnapshotPoint, kMaxSnapshotPoints> snapshot_points;
};

// Copies a finished or preempted request's recurrent state to the prefix cache.
struct StateSave {
  int slot;
  int snapshot;
};

// The sizes that determine the time of a forward pass.
struct ForwardWork {
  double rows = 0;
  double keys = 0;    // read from the KV cache, once for each sequence
  double scores = 0;  // pairs of a row and a key

  ForwardWork with_chunk(int chunk, int cached) const {
    return {rows + chunk, keys + cached + chunk, scores + chunk * (cached + chunk / 2.0)};
  }
};

// A summary of a round's work, from which the controller sizes the draft trees.
struct Load {
  int seqs = 0;        // decoding sequences
  int drafting = 0;    // decoding sequences that may have a dynamic tree
  int prompts = 0;     // running requests still in prefill
  int other_rows = 0;  // rows of prefill and of static trees
  double context = 0;  // the mean length of the decoding sequences
  // The next three are means over the `drafting` sequences.
  double lag = 0;          // tokens that a neural drafter must catch up on first
  double left = 0;         // tokens until max_length
  double trust = 0;        // as in SequencePlan
  bool is_closed = false;  // no request is waiting to replace one that finishes
};

// The draft budget for a round's dynamic trees.
struct Sizing {
  int nodes = 1;          // the most in one tree
  int draft_rows = 0;     // the most in all trees, without their roots
  int neural_seqs = 0;    // the most sequences that the neural drafter works on
  float least_trust = 0;  // sequences with less trust get no neural drafts
  int depth = 0;          // depth, width and expand_chance are as in TreeBounds
  int width = 0;
  float expand_chance = 0;
  bool is_probe = false;  // the round retries a neural drafter that has not been paying off
};

// One of `count` equal parts of the tower's pass over a large tile.
struct TileSlice {
  int index = 0;
  int count = 0;

  bool is_last() const { return index == count - 1; }
};

// A round's work on images.
struct ImagePlan {
  // The tiles to encode before the forward pass. Their pixels and TileCache rows are concatenated in order.
  std::vector<PromptTile> tiles;
  std::vector<std::uint8_t> pixels;
  std::vector<int> targets;
  TileSlice slice;  // if count > 0: of tiles.back(), or, if `tiles` is empty, of the tile begun earlier
  // As in ImageRows.
  std::vector<ImageRun> runs;
  std::vector<int> sources;
};

struct StepPlan {
  Transfers transfers;
  // These run after the spills, and before a restore or an admission takes the snapshot or the slot.
  std::vector<StateSave> saves;
  std::vector<Admission> admissions;
  std::vector<BlockGrant> grants;
  std::vector<BlockGrant> window_grants;
  std::vector<SequencePlan> seqs;
  ImagePlan images;
  std::vector<std::int64_t> admission_ids;  // for each sequence; a preempted request gets a new one
  int max_rows = 0;
  int max_logit_rows = 0;
  bool has_prefill = false;
  bool has_short_contexts = true;  // every decoding sequence is shorter than kShortContext
  bool has_masks = false;
  bool has_scores = false;
  TreeBounds trees;
  Load load;
  ForwardWork work;
  int draft_rows = 0;  // the most in all dynamic trees, without their roots
  DraftControl control{};
  // Only on a back end that does not run ahead. Entry n is the round's cost with n draft rows, in tokens.
  std::vector<double> row_prices;
  int lag = 0;  // tokens that the neural drafter must catch up on first
  bool is_probe = false;

  // Whether the device has anything to do. Without sequences, such a plan is run between rounds.
  bool has_work() const {
    return !seqs.empty() || images.slice.count > 0 || !saves.empty() || !transfers.empty();
  }
};

}  // namespace forerun
