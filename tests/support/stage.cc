#include "support/stage.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "support/buffers.h"

namespace forerun {

Part decoding(std::vector<Token> tokens) {
  Part part{.tokens = std::move(tokens)};
  part.cached = static_cast<int>(part.tokens.size()) - 1;
  part.tree.reset(part.tokens.back(), kMaxNodes, kMaxNodes);
  return part;
}

Part prefilling(std::vector<Token> tokens, int cached, int rows) {
  Part part = decoding(std::move(tokens));
  part.cached = cached;
  part.prefill_rows = rows;
  return part;
}

void grow_randomly(DraftTree& tree, int nodes, int vocabulary, std::mt19937& random) {
  const unsigned jumps = 1 + random() % 24;
  while (tree.size < nodes) {
    const int parent = random() % jumps == 0 ? static_cast<int>(random() % tree.size) : tree.size - 1;
    tree.add_child(parent, static_cast<Token>(random() % vocabulary), 0);
  }
}

std::vector<Token> with_path(std::vector<Token> tokens, const DraftTree& tree, int node) {
  const auto length = std::ssize(tokens);
  for (; node > 0; node = tree.parent[node]) tokens.insert(tokens.begin() + length, tree.token[node]);
  return tokens;
}

std::vector<Token> random_tokens(int count, int vocabulary, std::mt19937& random) {
  std::vector<Token> tokens(count);
  std::ranges::generate(tokens, [&] { return static_cast<Token>(random() % vocabulary); });
  return tokens;
}

Outcome accepting(const DraftTree& tree, int node) {
  Outcome outcome{.count = tree.depth[node] + 1};
  for (; node > 0; node = tree.parent[node]) outcome.path[tree.depth[node]] = static_cast<std::int8_t>(node);
  return outcome;
}

Stage::Stage(Backend& own, int slots, int max_length)
    : backend(own),
      arena(own),
      blocks(slots * ceil_div(max_length + kMaxNodes, kBlockTokens)),
      sequences{.slots = arena.span<Sequence>(slots),
                .tokens = arena.table<Token>(slots, max_length + kMaxNodes),
                .blocks = arena.table<int>(slots, blocks / slots),
                .biases = arena.table<TokenBias>(slots, kMaxBiases),
                .stop_tokens = arena.table<Token>(slots, kMaxStopTokens),
                .predictions = arena.table<Token>(slots, max_length),
                .ngrams = arena.table<std::uint32_t>(slots, ngram_buckets(max_length))},
      seqs(arena.span<SequencePlan>(slots)),
      trees(arena.span<DraftTree>(slots)),
      control(arena.span<DraftControl>(1)) {
  std::vector<int> shuffled(blocks);
  std::iota(shuffled.begin(), shuffled.end(), 0);
  std::shuffle(shuffled.begin(), shuffled.end(), std::mt19937(blocks));
  upload(backend, DeviceSpan<int>{sequences.blocks.data, blocks}, shuffled);
}

Batch Stage::lay_out(const std::vector<Part>& parts, int padding) {
  std::vector<Sequence> slots;
  std::vector<SequencePlan> planned;
  std::vector<DraftTree> planted;
  int prefill_rows = 0;
  for (const Part& part : parts) {
    const auto slot = static_cast<int>(slots.size());
    slots.push_back({static_cast<int>(part.tokens.size()), part.cached, part.prompt_length,
                     sequences.tokens.width, Finish::kNone, part.sampling});
    slots.back().sampling.bias_count = static_cast<int>(part.biases.size());
    planned.push_back({.slot = slot,
                       .prefill_rows = part.prefill_rows,
                       .max_nodes = part.tree.max_size,
                       .neural = true,
                       .scores = part.scores_prompt});
    planted.push_back(part.tree);
    prefill_rows += part.prefill_rows;
    upload(backend, sequences.tokens[slot], part.tokens);
    upload(backend, sequences.biases[slot], part.biases);
  }
  upload(backend, sequences.slots, slots);
  upload(backend, seqs, planned);
  upload(backend, trees, planted);

  const DeviceSpan<SequenceRows> runs = arena.span<SequenceRows>(static_cast<int>(parts.size()));
  const DeviceSpan<BatchTotals> totals = arena.span<BatchTotals>(1);
  backend.enqueue(CountRowsOp{sequences, seqs, trees, runs});
  backend.enqueue(PlaceRowsOp{runs, totals});
  const BatchTotals used = download(backend, totals)[0];
  const Batch batch{.runs = runs,
                    .rows = arena.span<Row>(used.rows + padding),
                    .near_cells = arena.table<int>(used.rows + padding, kNearKeys),
                    .logit_rows = arena.span<int>(used.logits + padding),
                    .blocks = sequences.blocks,
                    .prefill_rows = prefill_rows};
  backend.enqueue(BuildBatchOp{sequences, trees, totals, batch});
  return batch;
}

}  // namespace forerun
