#pragma once

#include "ops/speculate/draft_top_k.h"
#include "state/tree_shape.h"

// Grows draft trees level by level, as in EAGLE-2. Each level adds the drafter's top-k tokens after the nodes
// just run, keeps the likeliest nodes so far, and chooses which of the newest to expand next.
namespace forerun {

// A node that the drafter expands. Its KV goes to index SequenceRows::cached + cell, which the round has
// reserved for the tree.
struct FrontierNode {
  std::int8_t node;
  std::int8_t cell;      // -1 for the root, and for a node that needs none
  std::int8_t in_shape;  // in a static tree, the node of the shape
};

// A sequence's state between levels, other than its tree.
struct Expansion {
  FrontierNode frontier[kMaxDraftTopK];  // one for each row of the sequence's run
  int cells;                             // KV cells used so far
  std::int8_t cell_above[kMaxNodes];     // by cell: the parent's cell
};

// Starts the expansion by giving each root a row. The nodes that lookup has drafted stay, unless the tree is
// static. One item is a sequence.
struct StartExpansionOp {
  Sequences sequences;
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<Expansion> expansions;
  int lead;  // 1 if the drafter runs a token at its own position; 0 if one earlier, as EAGLE does
  float expand_chance;
  Batch batch;
  DeviceSpan<int> sources;  // gets the slot of each row

  int items() const { return seqs.size; }

  HOST_DEVICE void operator()(int i) const {
    const SequencePlan seq = seqs[i];
    DraftTree& tree = trees[i];
    expansions[i].cells = 0;
    expansions[i].frontier[0] = {0, -1, 0};
    float open = 1;
    for (int node = 1; expand_chance > 0 && !seq.is_static && node < tree.size; ++node)
      open -= tree.parent[node] == 0 ? tree.score[node] : 0;
    const bool grows = tree.has_neural_drafts =
        seq.neural && tree.max_size > 1 && tree.max_depth > 0 && greater(open, 0.0F) >= expand_chance;
    if (grows && seq.is_static) tree.size = 1;
    const int cached = grows ? sequences.slots[seq.slot].cached + lead : 0;
    batch.runs[i] = {.slot = seq.slot, .cached = cached, .rows = grows ? 1 : 0, .first_row = i};
    batch.rows[i] = Row::padding();
    sources[i] = grows ? seq.slot : -1;
    if (grows) lay_out_chain_row(batch, i, i, seq.slot, cached - 1, tree.token[0]);
  }
};

// Adds one level to every tree, and builds the drafter's batch for the next.
struct ExpandTreeOp {
  DeviceSpan<SequencePlan> seqs;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<TreeShape> shapes;
  DeviceSpan<Expansion> expansions;
  DeviceSpan<DraftControl> control;
  DeviceTable<DraftToken> drafts;
  int lead;                 // as for StartExpansionOp
  bool expansion_is_free;   // expanding a node stores no KV
  int mask_steps;           // if not 0, a level's nodes all share the drafts of one row of BuildMaskBatchOp
  int depth;                // of the nodes that this level adds
  int width;                // the most rows per sequence in the next level; 0 after the last
  float expand_chance;      // the lowest score at which expanding a node pays
  Batch batch;              // its runs describe this level on entry, and the next level on return
  DeviceSpan<int> sources;  // gets the row of each next row's parent
  // Gets the number of next rows. A back end that runs ahead pads each sequence to `width` rows; the others
  // pack the rows that are in use.
  DeviceSpan<int> next_rows;
};

struct Candidate {
  Token token;
  DraftConfidence confidence;
  std::int8_t parent;
  std::int8_t depth;
  std::int8_t source;    // for a node of the newest depth: its parent's index in the frontier, or -1
  std::int8_t in_shape;  // as in FrontierNode
  std::int8_t place;     // in the new tree, or -1
};

// What a team shares while it works on one sequence. The candidates are the tree's nodes, then the new
// drafts. No child is likelier than its parent, and ties go to the earlier one, so the likeliest always form
// a tree.
struct ExpandScratch {
  static constexpr int kCapacity = kMaxNodes + kMaxDraftTopK * kMaxDraftTopK;
  float score[kCapacity];  // negative for a discarded draft
  Candidate all[kCapacity];
  Expansion before;
  Expansion after;
  std::uint32_t kept;
  std::uint32_t chosen;
  bool may_expand[kMaxNodes];             // by place
  std::uint8_t expanding[kMaxDraftTopK];  // the candidate behind each node of the new frontier
};

// Expands one sequence's tree by one level.
template <class Team>
struct Expander {
  Team& team;
  const ExpandTreeOp& op;
  ExpandScratch& shared;
  int index;
  SequencePlan seq = op.seqs[index];
  SequenceRows run = op.batch.runs[index];
  DraftTree& tree = op.trees[index];
  int old = tree.size;
  int max_size = tree.max_size;
  int max_depth = tree.max_depth;
  int count = old + run.rows * op.drafts.width;

  HOST_DEVICE DraftToken draft_of(int expanded, int rank) const {
    return op
        .drafts[op.mask_steps > 0 ? index * op.mask_steps + op.depth - 2 : run.first_row + expanded][rank];
  }

  HOST_DEVICE void gather() const {
    const Expansion& expansion = op.expansions[index];
    if (team.rank() == 0) shared.kept = shared.chosen = 0;
    for (int i = team.rank(); i < count; i += team.size()) {
      if (i < old) {
        shared.all[i] = {tree.token[i], tree.confidence[i], tree.parent[i], tree.depth[i], -1};
        shared.score[i] = tree.score[i];
        continue;
      }
      const int source = (i - old) / op.drafts.width;
      const int rank = (i - old) % op.drafts.width;
      const FrontierNode expanded = expansion.frontier[source];
      const DraftToken draft = draft_of(source, rank);
      const DraftConfidence confidence{0, DraftConfidence::of(draft.chance)};
      const float score =
          tree.score[expanded.node] * op.control[0].chance(draft.chance, confidence, seq.trust);
      const bool fits = !seq.is_static || rank < op.shapes[run.slot].children[expanded.in_shape];
      const int in_shape = seq.is_static ? op.shapes[run.slot].first_child[expanded.in_shape] + rank : 0;
      shared.all[i] = {draft.token,
                       confidence,
                       expanded.node,
                       static_cast<std::int8_t>(op.depth),
                       static_cast<std::int8_t>(source),
                       static_cast<std::int8_t>(in_shape)};
      shared.score[i] = score > 0 && fits ? score : -1;
    }
    // The team's last threads do this, since they have no candidates.
    for (int i = team.size() - 1 - team.rank(); i < kMaxNodes; i += team.size()) {
      shared.may_expand[i] = false;
      shared.after.cell_above[i] = expansion.cell_above[i];
      if (i < run.rows) shared.before.frontier[i] = expansion.frontier[i];
      if (i == 0) shared.before.cells = expansion.cells;
    }
    team.sync();
  }

  // A draft that duplicates one of lookup's nodes only raises the scores of that node and its descendants.
  HOST_DEVICE void merge_with_lookup() const {
    for (int node = team.rank(); node < old; node += team.size()) {
      Candidate& found = shared.all[node];
      for (int row = 0; found.depth == op.depth && row < run.rows; ++row) {
        if (shared.before.frontier[row].node == found.parent) found.source = static_cast<std::int8_t>(row);
      }
      for (int rank = 0; found.source >= 0 && rank < op.drafts.width; ++rank) {
        const int twin = old + found.source * op.drafts.width + rank;
        if (shared.all[twin].token != found.token || shared.score[twin] < 0) continue;
        const float claimed =
            greater(draft_of(found.source, rank).chance, found.confidence.of_lookup().claimed());
        found.confidence.neural = shared.all[twin].confidence.neural;
        shared.score[node] =
            greater(shared.score[node],
                    shared.score[found.parent] * op.control[0].chance(claimed, found.confidence, seq.trust));
        shared.score[twin] = -1;
      }
    }
    team.sync();
    for (int node = team.rank(); node < old; node += team.size()) {
      int above = node;
      while (shared.all[above].depth > op.depth) above = shared.all[above].parent;
      if (above != node && shared.score[above] > tree.score[above])
        shared.score[node] = shared.score[node] / tree.score[above] * shared.score[above];
    }
    team.sync();
  }

  HOST_DEVICE void keep_likeliest() const {
    for (int i = team.rank(); i < count; i += team.size()) {
      const float score = shared.score[i];
      int place = score < 0 ? max_size : 0;
      for (int j = 0; score >= 0 && j < count; ++j)
        place +=
            static_cast<int>(shared.score[j] > score) | static_cast<int>(shared.score[j] == score && j < i);
      shared.all[i].place = static_cast<std::int8_t>(place < max_size ? place : -1);
      if (place < max_size) team.add(&shared.kept, 1U);
    }
    team.sync();
    if (team.rank() == 0) tree.size = static_cast<int>(shared.kept);
    for (int i = team.rank(); i < count; i += team.size()) {
      const Candidate node = shared.all[i];
      if (node.place <= 0) continue;
      tree.token[node.place] = node.token;
      tree.score[node.place] = shared.score[i];
      tree.confidence[node.place] = node.confidence;
      tree.parent[node.place] = shared.all[node.parent].place;
      tree.depth[node.place] = node.depth;
      shared.may_expand[node.place] = is_worth_running(i);
    }
    team.sync();
  }

  HOST_DEVICE bool is_worth_running(int i) const {
    const Candidate node = shared.all[i];
    // Any child of a full tree's last node would be dropped.
    if (node.source < 0 || node.place == max_size - 1) return false;
    if (seq.is_static) return op.shapes[run.slot].children[node.in_shape] > 0;
    // Expanding a node gains at most the probability that its children from lookup do not cover.
    float open = shared.score[i];
    for (int j = i + 1; j < old && op.expand_chance > 0; ++j)
      open -= shared.all[j].parent == i && shared.all[j].place > 0 ? shared.score[j] : 0;
    return open >= op.expand_chance;
  }

  // Chooses the likeliest nodes worth expanding, while KV cells remain for them. Returns their number.
  HOST_DEVICE int choose_frontier() const {
    Expansion& expansion = op.expansions[index];
    const int cells = op.expansion_is_free ? op.width : max_size - op.lead - shared.before.cells;
    const int room = op.depth < max_depth ? lesser(op.width, cells) : 0;
    for (int i = team.rank(); i < count && room > 0; i += team.size()) {
      const Candidate node = shared.all[i];
      if (node.place <= 0 || !shared.may_expand[node.place]) continue;
      int row = 0;
      for (int place = 0; place < node.place; ++place) row += shared.may_expand[place] ? 1 : 0;
      if (row >= room) continue;
      const int cell = op.expansion_is_free ? -1 : shared.before.cells + row;
      if (cell >= 0)
        expansion.cell_above[cell] = shared.after.cell_above[cell] = shared.before.frontier[node.source].cell;
      expansion.frontier[row] =
          shared.after.frontier[row] = {node.place, static_cast<std::int8_t>(cell), node.in_shape};
      shared.expanding[row] = static_cast<std::uint8_t>(i);
      team.add(&shared.chosen, 1U);
    }
    team.sync();
    const auto chosen = static_cast<int>(shared.chosen);
    if (team.rank() == 0 && !op.expansion_is_free) expansion.cells = shared.before.cells + chosen;
    return chosen;
  }

  HOST_DEVICE void lay_out(int first_row, int chosen) const {
    for (int i = team.rank(); i < op.width * kNearKeys; i += team.size()) {
      const int row = i / kNearKeys;
      const int back = i % kNearKeys;
      if (row >= chosen) {
        if (back == 0) op.batch.rows[first_row + row] = Row::padding();
        if (back == 0) op.sources[first_row + row] = -1;
        continue;
      }
      int above = shared.after.frontier[row].cell;  // relative to `cached`; -1 is the cell before it
      int steps = back;
      for (; steps > 0 && above >= 0; --steps) above = shared.after.cell_above[above];
      const int at = run.cached + above - steps;
      const int cell = at >= 0 ? cell_of(op.batch.blocks[run.slot], at) : -1;
      op.batch.near_cells[first_row + row][kNearKeys - 1 - back] = cell;
      if (back > 0) continue;
      const Candidate node = shared.all[shared.expanding[row]];
      op.batch.rows[first_row + row] = {node.token, run.cached + op.depth - 1, cell, index};
      op.sources[first_row + row] = run.first_row + node.source;
    }
    if (team.rank() != 0) return;
    op.batch.runs[index].rows = chosen;
    op.batch.runs[index].first_row = first_row;
  }
};

// Expands one tree by a level. Lays out its next rows from `first_row` on, padded to op.width, and returns
// the number in use.
template <class Team>
HOST_DEVICE int expand_level(Team& team, const ExpandTreeOp& op, int seq, int first_row,
                             ExpandScratch& shared) {
  const Expander<Team> expander{team, op, shared, seq};
  int chosen = 0;
  if (expander.run.rows > 0) {
    expander.gather();
    expander.merge_with_lookup();
    expander.keep_likeliest();
    chosen = expander.choose_frontier();
  } else {
    team.sync();  // every thread must have read the run before it changes
  }
  expander.lay_out(first_row, chosen);
  return chosen;
}

}  // namespace forerun
