#pragma once

#include <cmath>

#include "ops/team.h"
#include "state/batch.h"

// The ops that turn the host's plan into a batch, in the order in which they run.
namespace forerun {

// Writes newly allocated blocks to the block tables. One item is a grant.
struct AssignBlocksOp {
  DeviceSpan<BlockGrant> grants;
  DeviceTable<int> blocks;

  int items() const { return grants.size; }

  HOST_DEVICE void operator()(int i) const { blocks[grants[i].slot][grants[i].index] = grants[i].block; }
};

// Resets each tree to its root, for a drafter to grow. A sequence that is not decoding gets a depth limit of
// 0. One item is a sequence.
struct InitTreesOp {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;

  int items() const { return seqs.size; }

  HOST_DEVICE void operator()(int i) const {
    const SequencePlan seq = seqs[i];
    if (seq.slot < 0) return trees[i].reset(0, 1, 0);
    const Sequence& sequence = sequences.slots[seq.slot];
    const bool decodes = seq.prefill_rows == 0 && sequence.finish == Finish::kNone;
    const int room = decodes ? sequence.max_length - sequence.length - 1 : 0;
    trees[i].reset(sequences.tokens[seq.slot][sequence.length - 1], seq.max_nodes, room);
  }
};

// Counts the rows and logits that each sequence needs, after drafting. One item is a sequence.
struct CountRowsOp {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<SequenceRows> runs;

  int items() const { return runs.size; }

  HOST_DEVICE void operator()(int i) const {
    const SequencePlan seq = seqs[i];
    SequenceRows run{};
    run.slot = seq.slot;
    if (seq.slot >= 0 && sequences.slots[seq.slot].finish == Finish::kNone) {
      const Sequence& sequence = sequences.slots[seq.slot];
      run.cached = sequence.cached + seq.rows_ahead;
      run.is_prefill = seq.prefill_rows > 0;
      if (run.is_prefill) {
        run.rows = seq.prefill_rows;
        run.logit_count = run.cached + run.rows == sequence.length ? 1 : 0;
        run.scored = seq.scores ? run.rows - run.logit_count : 0;
      } else {
        if (!trees[i].far_keys_in_place()) trees[i].put_trunk_first();
        run.rows = run.logit_count = trees[i].size;
      }
    }
    runs[i] = run;
  }
};

// A prefix sum that gives each run its first row and first logit. There is one item.
struct PlaceRowsOp {
  static constexpr bool kIsBookkeeping = true;

  DeviceSpan<SequenceRows> runs;
  DeviceSpan<BatchTotals> totals;

  static int items() { return 1; }

  HOST_DEVICE void operator()(auto& team, int /*item*/) const {
    const ThreadRange own(team, runs.size);
    const auto size_of = [&](int i) {
      return static_cast<std::uint64_t>(runs[i].scored + runs[i].logit_count) << 32 | runs[i].rows;
    };
    const auto split = [](std::uint64_t both) {
      return BatchTotals{static_cast<int>(both & 0xffffffffU), static_cast<int>(both >> 32)};
    };
    std::uint64_t sum = 0;
    for (int i = own.first; i < own.end; ++i) sum += size_of(i);
    std::uint64_t total = 0;
    std::uint64_t before = team.sum_before(sum, total);
    for (int i = own.first; i < own.end; before += size_of(i++)) {
      runs[i].first_row = split(before).rows;
      runs[i].first_logit = split(before).logits + runs[i].scored;
    }
    if (team.rank() == 0) totals[0] = split(total);
  }
};

// Fills in each row's token, position, KV cell and near cells, and pads the batch. One item is a row.
struct BuildBatchOp {
  Sequences sequences;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<BatchTotals> totals;
  Batch batch;

  int items() const { return batch.rows.size; }

  HOST_DEVICE void operator()(int row) const {
    if (row >= totals[0].logits && row < batch.logit_rows.size) batch.logit_rows[row] = -1;
    if (row >= totals[0].rows) {
      batch.rows[row] = Row::padding();
      return;
    }
    const int owner = find_run(batch.runs, row);
    const SequenceRows run = batch.runs[owner];
    const DraftTree& tree = trees[owner];
    const DeviceSpan<int> blocks = batch.blocks[run.slot];
    const int node = row - run.first_row;
    const int index = run.cached + node;
    batch.rows[row] =
        run.is_prefill ? Row{sequences.tokens[run.slot][index], index, cell_of(blocks, index), owner}
                       : Row{tree.token[node], run.cached + tree.depth[node], cell_of(blocks, index), owner};

    const int logit = node - (run.rows - run.logit_count);
    if (logit >= -run.scored) batch.logit_rows[run.first_logit + logit] = row;

    if (const DeviceSpan<int> parents = batch.ancestry.parents; !run.is_prefill && parents.size > 0)
      parents[row] = node == 0 ? -1 : run.first_row + tree.parent[node];
    list_near_cells(batch, run, node, [&](int child) { return tree.parent[child]; });
  }
};

// Translates a batch's cells to the block tables of sliding-window layers. One item is a row and a near key.
struct MapToWindowBlocksOp {
  Batch batch;
  Batch windowed;

  int items() const { return batch.rows.size * kNearKeys; }

  HOST_DEVICE void operator()(int i) const {
    const int row = i / kNearKeys;
    const int near = i % kNearKeys;
    Row own = batch.rows[row];
    own.cell = own.run < 0 ? -1 : batch.near_cells[row][near];
    if (own.cell >= 0) {
      const int slot = batch.runs[own.run].slot;
      int index = (own.position - kNearKeys + 1 + near) / kBlockTokens;  // no key lies before its position
      while (batch.blocks[slot][index] != own.cell / kBlockTokens) ++index;
      own.cell = windowed.blocks[slot][index] * kBlockTokens + own.cell % kBlockTokens;
    }
    windowed.near_cells[row][near] = own.cell;
    if (near == kNearKeys - 1) windowed.rows[row] = own;
  }
};

// Computes each row's RoPE cosines, then sines. A pair with frequency 0 is not rotated, and
// gets no `magnitude`. One item is a row and a frequency.
struct RopeTableOp {
  DeviceSpan<Row> rows;
  DeviceSpan<float> frequencies;
  float magnitude;
  Matrix rotations;
  float gain = 1;  // on every pair
  // For M-RoPE.
  RopeSections sections;
  ImageGrids images;
  DeviceSpan<SequenceRows> runs;

  int items() const { return rows.size * frequencies.size; }

  HOST_DEVICE void operator()(int i) const {
    const int row = i / frequencies.size;
    const int pair = i % frequencies.size;
    const Row own = rows[row];
    const int position = images.counts.size > 0 && own.run >= 0
                             ? images.position_of(runs[own.run].slot, own.position, sections.axis_of(pair))
                             : own.position;
    const float angle = static_cast<float>(position) * frequencies[pair];
    const float size = frequencies[pair] != 0 ? gain * magnitude : gain;
    rotations.row<float>(row)[pair] = cosf(angle) * size;
    rotations.row<float>(row)[frequencies.size + pair] = sinf(angle) * size;
  }
};

}  // namespace forerun
