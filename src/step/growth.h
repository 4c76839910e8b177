#pragma once

#include "step/guesses.h"
#include "step/tree_shape.h"

// Grows trees level by level from a neural drafter's guesses. Each level adds the guesses of the nodes that
// were just run, keeps the likeliest nodes of all so far, and chooses which of the newest to run next.
namespace forerun {

// No child is likelier than its parent, and ties go to the older node, so the likeliest always form a tree.
struct Candidate {
  Token token;
  float score;
  std::int16_t id;  // the root's is 0; in a static tree, the node of the shape
  std::int16_t parent;
  int depth;
  Clues clues;
};

// A node that the drafter runs. Its KV goes to index Run::cached + cell, which the round's tree has reserved.
struct Shoot {
  float score;
  int id;
  int cell;  // -1 for the root, and for a node that needs none
};

// One turn's state between the levels.
struct Growth {
  int size;
  Candidate nodes[kMaxNodes];  // without the root
  Shoot shoots[kMaxGuesses];   // one for each row of the turn's run
  int cells;
  std::int8_t cell_above[kMaxNodes];
};

// For each turn: takes over what is in its tree already, unless that is to be static, and gives its root a
// row.
struct StartGrowth {
  Sequences sequences;
  DeviceSpan<Turn> turns;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<Growth> growths;
  int lead;  // 1 if a token's row is at its position, 0 if it is at the one before
  float shoot_chance;
  Batch batch;
  DeviceSpan<int> sources;  // gets the slot of each row

  HOST_DEVICE void operator()(int i) const {
    const Turn turn = turns[i];
    DraftTree& tree = trees[i];
    Growth& growth = growths[i];
    growth.size = turn.is_static ? 0 : tree.size - 1;
    growth.cells = 0;
    growth.shoots[0] = {1, 0, -1};
    float open = 1;
    for (int node = 1; node <= growth.size; ++node) {
      growth.nodes[node - 1] = {tree.token[node],  tree.score[node], static_cast<std::int16_t>(node),
                                tree.parent[node], tree.depth[node], tree.clues[node]};
      open -= tree.parent[node] == 0 ? tree.score[node] : 0;
    }
    const bool grows = tree.consulted =
        turn.neural && tree.max_size > 1 && tree.max_depth > 0 && greater(open, 0.0F) >= shoot_chance;
    const int cached = grows ? sequences.slots[turn.slot].cached + lead : 0;
    batch.runs[i] = {.slot = turn.slot, .cached = cached, .rows = grows ? 1 : 0, .first_row = i};
    batch.rows[i] = {0, 0, -1, -1};
    sources[i] = grows ? turn.slot : -1;
    if (grows) lay_out_in_line(batch, i, i, turn.slot, cached - 1, tree.token[0]);
  }
};

struct GrowJob {
  DeviceSpan<Turn> turns;
  DeviceSpan<DraftTree> trees;
  DeviceSpan<TreeShape> shapes;
  DeviceSpan<Growth> growths;
  DeviceSpan<Steering> steering;
  DeviceTable<Guess> guesses;
  int lead;                 // as for StartGrowth
  bool shoots_are_free;     // running a node stores no KV
  int mask_steps;           // if not 0, a turn's nodes all share the guesses of its row of LayOutMasks
  int depth;                // of the guesses
  int width;                // the most rows that a turn runs next, 0 after the last level
  float shoot_chance;       // the least that pays for running a node
  Batch batch;              // its runs describe the guesses, and then the next rows
  DeviceSpan<int> sources;  // gets the row of each next row's parent
};

// What a team shares while it works on one turn.
struct Nursery {
  Candidate all[kMaxNodes + kMaxGuesses * kMaxGuesses];
  Growth next;
  int chosen;
  Token token[kMaxGuesses];
  int source[kMaxGuesses];
};

// Fills shared.all with the old nodes and the new guesses, and returns their number. A guess that repeats a
// node, which lookup found, only raises its score and those below it.
template <class Team>
HOST_DEVICE int gather_candidates(Team& team, const GrowJob& job, int turn, Run run, Nursery& shared) {
  const Growth& growth = job.growths[turn];
  const int old = growth.size;
  const int each = job.guesses.width;
  const bool is_static = job.turns[turn].is_static;
  const float trust = job.turns[turn].trust;
  for (int i = team.rank(); i < old; i += team.size()) shared.all[i] = growth.nodes[i];
  team.sync();
  for (int i = team.rank(); i < run.rows * each; i += team.size()) {
    const Shoot shoot = growth.shoots[i / each];
    const int turn_row =
        job.mask_steps > 0 ? turn * job.mask_steps + job.depth - 2 : run.first_row + i / each;
    const Guess guess = job.guesses[turn_row][i % each];
    const int id = is_static ? job.shapes[run.slot].first_child[shoot.id] + i % each
                             : job.depth * kMaxGuesses * kMaxGuesses + i;
    const Clues clues{0, Clues::of(guess.chance)};
    Candidate fresh{guess.token,
                    shoot.score * job.steering[0].chance(guess.chance, clues, trust),
                    static_cast<std::int16_t>(id),
                    static_cast<std::int16_t>(shoot.id),
                    job.depth,
                    clues};
    if (!(fresh.score > 0) || (is_static && i % each >= job.shapes[run.slot].children[shoot.id]))
      fresh.score = -1;
    for (int j = 0; j < old && fresh.score > 0; ++j) {
      if (shared.all[j].parent != fresh.parent || shared.all[j].token != fresh.token) continue;
      Candidate& found = shared.all[j];
      found.clues.neural = clues.neural;
      const float claimed = greater(guess.chance, static_cast<float>(found.clues.lookup) / 255);
      found.score = greater(found.score, shoot.score * job.steering[0].chance(claimed, found.clues, trust));
      fresh.score = -1;
    }
    shared.all[old + i] = fresh;
  }
  team.sync();
  const DraftTree& tree = job.trees[turn];
  for (int node = 1 + team.rank(); node <= old; node += team.size()) {
    int above = node;
    while (tree.depth[above] > job.depth) above = tree.parent[above];
    if (above != node && shared.all[above - 1].score > tree.score[above])
      shared.all[node - 1].score = tree.score[node] / tree.score[above] * shared.all[above - 1].score;
  }
  team.sync();
  return old + run.rows * each;
}

// Sorts the best candidates into shared.next, and writes them to the tree.
template <class Team>
HOST_DEVICE void keep_likeliest(Team& team, int count, DraftTree& tree, Nursery& shared) {
  int kept = 0;
  for (int i = team.rank(); i < count; i += team.size()) {
    const float score = shared.all[i].score;
    int rank = 0;
    for (int j = 0; j < count; ++j)
      rank += shared.all[j].score > score || (shared.all[j].score == score && j < i) ? 1 : 0;
    if (rank + 1 >= tree.max_size || score < 0) continue;
    shared.next.nodes[rank] = shared.all[i];
    kept = greater(kept, rank + 1);
  }
  kept = static_cast<int>(team.max(kept));
  for (int i = team.rank(); i < kept; i += team.size()) {
    const Candidate node = shared.next.nodes[i];
    int parent = 0;
    for (int j = 0; j < i; ++j) parent = shared.next.nodes[j].id == node.parent ? j + 1 : parent;
    tree.token[i + 1] = node.token;
    tree.score[i + 1] = node.score;
    tree.clues[i + 1] = node.clues;
    tree.parent[i + 1] = static_cast<std::int8_t>(parent);
    tree.depth[i + 1] = static_cast<std::int8_t>(node.depth);
  }
  if (team.rank() == 0) tree.size = 1 + (shared.next.size = kept);
}

// The likeliest of the newest nodes whose parents were run, as long as the turn has cells for them.
HOST_DEVICE inline void choose_shoots(const GrowJob& job, int turn, Run run, Nursery& shared) {
  const Growth& growth = job.growths[turn];
  const DraftTree& tree = job.trees[turn];
  Growth& next = shared.next;
  next.cells = growth.cells;
  shared.chosen = 0;
  const int cells = job.shoots_are_free ? job.width : tree.max_size - job.lead - next.cells;
  const int room = job.depth < tree.max_depth ? lesser(job.width, cells) : 0;
  // The last node of a full tree could have no child that stays.
  for (int i = 0; i < lesser(next.size, tree.max_size - 2) && shared.chosen < room; ++i) {
    const Candidate node = next.nodes[i];
    if (node.depth != job.depth) continue;
    // Running a node gains at most what its children from lookup leave open.
    float open = node.score;
    for (int j = i + 1; j < next.size && job.shoot_chance > 0; ++j)
      open -= next.nodes[j].parent == node.id ? next.nodes[j].score : 0;
    if (job.turns[turn].is_static ? job.shapes[run.slot].children[node.id] == 0 : open < job.shoot_chance)
      continue;
    for (int row = 0; row < run.rows; ++row) {
      if (growth.shoots[row].id != node.parent) continue;
      if (!job.shoots_are_free)
        next.cell_above[next.cells] = static_cast<std::int8_t>(growth.shoots[row].cell);
      next.shoots[shared.chosen] = {node.score, node.id, job.shoots_are_free ? -1 : next.cells++};
      shared.token[shared.chosen] = node.token;
      shared.source[shared.chosen++] = run.first_row + row;
    }
  }
}

// Lays out the turn's next rows from `first_row` on, padded to job.width, and returns the number in use.
template <class Team>
HOST_DEVICE int grow_level(Team& team, const GrowJob& job, int turn, int first_row, Nursery& shared) {
  Run run = job.batch.runs[turn];
  Growth& growth = job.growths[turn];
  int chosen = 0;
  if (run.rows > 0) {
    for (int i = team.rank(); i < growth.cells; i += team.size())
      shared.next.cell_above[i] = growth.cell_above[i];

    keep_likeliest(team, gather_candidates(team, job, turn, run, shared), job.trees[turn], shared);
    if (team.rank() == 0) choose_shoots(job, turn, run, shared);
    team.sync();
    chosen = shared.chosen;
    for (int i = team.rank(); i < shared.next.size; i += team.size()) growth.nodes[i] = shared.next.nodes[i];
    for (int i = team.rank(); i < shared.next.cells; i += team.size())
      growth.cell_above[i] = shared.next.cell_above[i];
    for (int i = team.rank(); i < chosen; i += team.size()) growth.shoots[i] = shared.next.shoots[i];
    if (team.rank() == 0) {
      growth.size = shared.next.size;
      growth.cells = shared.next.cells;
    }
  }
  team.sync();

  for (int i = team.rank(); i < job.width * kNearKeys; i += team.size()) {
    const int row = i / kNearKeys;
    const int back = i % kNearKeys;
    if (row >= chosen) {
      if (back == 0) job.batch.rows[first_row + row] = {0, 0, -1, -1};
      if (back == 0) job.sources[first_row + row] = -1;
      continue;
    }
    int above =
        shared.next.shoots[row].cell;  // counts from `cached`, and turns negative in the rows before it
    for (int step = 0; step < back; ++step) above = above < 0 ? above - 1 : shared.next.cell_above[above];
    const int cell = run.cached + above >= 0 ? cell_of(job.batch.blocks[run.slot], run.cached + above) : -1;
    job.batch.near_cells[first_row + row][kNearKeys - 1 - back] = cell;
    if (back > 0) continue;
    job.batch.rows[first_row + row] = {shared.token[row], run.cached + job.depth - 1, cell, turn};
    job.sources[first_row + row] = shared.source[row];
  }
  run.rows = chosen;
  run.first_row = first_row;
  if (team.rank() == 0) job.batch.runs[turn] = run;
  return chosen;
}

}  // namespace forerun
