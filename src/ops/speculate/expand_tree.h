#pragma once

#include "ops/speculate/draft_top_k.h"
#include "state/tree_shape.h"

// Grows trees level by level from a neural drafter's guesses. Each level adds the guesses of the nodes that
// were just run, keeps the likeliest nodes of all so far, and chooses which of the newest to run next.
namespace forerun {

// A node that the drafter runs. Its KV goes to index Run::cached + cell, which the round's tree has reserved.
struct Shoot {
  std::int8_t node;
  std::int8_t cell;      // -1 for the root, and for a node that needs none
  std::int8_t in_shape;  // in a static tree, the node of the shape
};

// One turn's state between the levels, beside its tree.
struct Growth {
  Shoot shoots[kMaxGuesses];  // one for each row of the turn's run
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
    growths[i].cells = 0;
    growths[i].shoots[0] = {0, -1, 0};
    float open = 1;
    for (int node = 1; shoot_chance > 0 && !turn.is_static && node < tree.size; ++node)
      open -= tree.parent[node] == 0 ? tree.score[node] : 0;
    const bool grows = tree.consulted =
        turn.neural && tree.max_size > 1 && tree.max_depth > 0 && greater(open, 0.0F) >= shoot_chance;
    if (grows && turn.is_static) tree.size = 1;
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

struct Candidate {
  Token token;
  Clues clues;
  std::int8_t parent;
  std::int8_t depth;
  std::int8_t source;    // for a node of the newest depth: the shoot that is its parent, or -1
  std::int8_t in_shape;  // as for a shoot
  std::int8_t place;     // in the new tree, or -1
};

// What a team shares while it works on one turn. The candidates are the tree's nodes, then the new guesses.
// No child is likelier than its parent, and ties go to the earlier one, so the likeliest always form a tree.
struct Nursery {
  static constexpr int kRoom = kMaxNodes + kMaxGuesses * kMaxGuesses;
  float score[kRoom];  // negative for a guess that is void
  Candidate all[kRoom];
  Growth before;
  Growth after;
  std::uint32_t kept;
  std::uint32_t chosen;
  bool may_shoot[kMaxNodes];           // by place
  std::uint8_t shooting[kMaxGuesses];  // the candidate behind each new shoot
};

// One level of one turn.
template <class Team>
struct Grower {
  Team& team;
  const GrowJob& job;
  Nursery& shared;
  int index;
  Turn turn = job.turns[index];
  Run run = job.batch.runs[index];
  DraftTree& tree = job.trees[index];
  int old = tree.size;
  int max_size = tree.max_size;
  int max_depth = tree.max_depth;
  int count = old + run.rows * job.guesses.width;

  HOST_DEVICE Guess guess_of(int shoot, int rank) const {
    return job
        .guesses[job.mask_steps > 0 ? index * job.mask_steps + job.depth - 2 : run.first_row + shoot][rank];
  }

  HOST_DEVICE void gather() const {
    const Growth& growth = job.growths[index];
    if (team.rank() == 0) shared.kept = shared.chosen = 0;
    for (int i = team.rank(); i < count; i += team.size()) {
      if (i < old) {
        shared.all[i] = {tree.token[i], tree.clues[i], tree.parent[i], tree.depth[i], -1};
        shared.score[i] = tree.score[i];
        continue;
      }
      const int source = (i - old) / job.guesses.width;
      const int rank = (i - old) % job.guesses.width;
      const Shoot shoot = growth.shoots[source];
      const Guess guess = guess_of(source, rank);
      const Clues clues{0, Clues::of(guess.chance)};
      const float score = tree.score[shoot.node] * job.steering[0].chance(guess.chance, clues, turn.trust);
      const bool fits = !turn.is_static || rank < job.shapes[run.slot].children[shoot.in_shape];
      const int in_shape = turn.is_static ? job.shapes[run.slot].first_child[shoot.in_shape] + rank : 0;
      shared.all[i] = {guess.token,
                       clues,
                       shoot.node,
                       static_cast<std::int8_t>(job.depth),
                       static_cast<std::int8_t>(source),
                       static_cast<std::int8_t>(in_shape)};
      shared.score[i] = score > 0 && fits ? score : -1;
    }
    // The last members have no candidates.
    for (int i = team.size() - 1 - team.rank(); i < kMaxNodes; i += team.size()) {
      shared.may_shoot[i] = false;
      shared.after.cell_above[i] = growth.cell_above[i];
      if (i < run.rows) shared.before.shoots[i] = growth.shoots[i];
      if (i == 0) shared.before.cells = growth.cells;
    }
    team.sync();
  }

  // A guess that repeats a node, which lookup found, only raises its score and those below it.
  HOST_DEVICE void merge_with_lookup() const {
    for (int node = team.rank(); node < old; node += team.size()) {
      Candidate& found = shared.all[node];
      for (int row = 0; found.depth == job.depth && row < run.rows; ++row) {
        if (shared.before.shoots[row].node == found.parent) found.source = static_cast<std::int8_t>(row);
      }
      for (int rank = 0; found.source >= 0 && rank < job.guesses.width; ++rank) {
        const int twin = old + found.source * job.guesses.width + rank;
        if (shared.all[twin].token != found.token || shared.score[twin] < 0) continue;
        const float claimed = greater(guess_of(found.source, rank).chance, found.clues.of_lookup().claimed());
        found.clues.neural = shared.all[twin].clues.neural;
        shared.score[node] =
            greater(shared.score[node],
                    shared.score[found.parent] * job.steering[0].chance(claimed, found.clues, turn.trust));
        shared.score[twin] = -1;
      }
    }
    team.sync();
    for (int node = team.rank(); node < old; node += team.size()) {
      int above = node;
      while (shared.all[above].depth > job.depth) above = shared.all[above].parent;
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
      tree.clues[node.place] = node.clues;
      tree.parent[node.place] = shared.all[node.parent].place;
      tree.depth[node.place] = node.depth;
      shared.may_shoot[node.place] = is_worth_running(i);
    }
    team.sync();
  }

  HOST_DEVICE bool is_worth_running(int i) const {
    const Candidate node = shared.all[i];
    // The last node of a full tree could have no child that stays.
    if (node.source < 0 || node.place == max_size - 1) return false;
    if (turn.is_static) return job.shapes[run.slot].children[node.in_shape] > 0;
    // Running a node gains at most what its children from lookup leave open.
    float open = shared.score[i];
    for (int j = i + 1; j < old && job.shoot_chance > 0; ++j)
      open -= shared.all[j].parent == i && shared.all[j].place > 0 ? shared.score[j] : 0;
    return open >= job.shoot_chance;
  }

  // The likeliest of those, as long as the turn has cells for them.
  HOST_DEVICE int choose_shoots() const {
    Growth& growth = job.growths[index];
    const int cells = job.shoots_are_free ? job.width : max_size - job.lead - shared.before.cells;
    const int room = job.depth < max_depth ? lesser(job.width, cells) : 0;
    for (int i = team.rank(); i < count && room > 0; i += team.size()) {
      const Candidate node = shared.all[i];
      if (node.place <= 0 || !shared.may_shoot[node.place]) continue;
      int row = 0;
      for (int place = 0; place < node.place; ++place) row += shared.may_shoot[place] ? 1 : 0;
      if (row >= room) continue;
      const int cell = job.shoots_are_free ? -1 : shared.before.cells + row;
      if (cell >= 0)
        growth.cell_above[cell] = shared.after.cell_above[cell] = shared.before.shoots[node.source].cell;
      growth.shoots[row] =
          shared.after.shoots[row] = {node.place, static_cast<std::int8_t>(cell), node.in_shape};
      shared.shooting[row] = static_cast<std::uint8_t>(i);
      team.add(&shared.chosen, 1U);
    }
    team.sync();
    const auto chosen = static_cast<int>(shared.chosen);
    if (team.rank() == 0 && !job.shoots_are_free) growth.cells = shared.before.cells + chosen;
    return chosen;
  }

  HOST_DEVICE void lay_out(int first_row, int chosen) const {
    for (int i = team.rank(); i < job.width * kNearKeys; i += team.size()) {
      const int row = i / kNearKeys;
      const int back = i % kNearKeys;
      if (row >= chosen) {
        if (back == 0) job.batch.rows[first_row + row] = {0, 0, -1, -1};
        if (back == 0) job.sources[first_row + row] = -1;
        continue;
      }
      int above =
          shared.after.shoots[row].cell;  // counts from `cached`, and is negative in the rows before it
      int steps = back;
      for (; steps > 0 && above >= 0; --steps) above = shared.after.cell_above[above];
      const int at = run.cached + above - steps;
      const int cell = at >= 0 ? cell_of(job.batch.blocks[run.slot], at) : -1;
      job.batch.near_cells[first_row + row][kNearKeys - 1 - back] = cell;
      if (back > 0) continue;
      const Candidate node = shared.all[shared.shooting[row]];
      job.batch.rows[first_row + row] = {node.token, run.cached + job.depth - 1, cell, index};
      job.sources[first_row + row] = run.first_row + node.source;
    }
    if (team.rank() != 0) return;
    job.batch.runs[index].rows = chosen;
    job.batch.runs[index].first_row = first_row;
  }
};

// Lays out the turn's next rows from `first_row` on, padded to job.width, and returns the number in use.
template <class Team>
HOST_DEVICE int grow_level(Team& team, const GrowJob& job, int turn, int first_row, Nursery& shared) {
  const Grower<Team> grower{team, job, shared, turn};
  int chosen = 0;
  if (grower.run.rows > 0) {
    grower.gather();
    grower.merge_with_lookup();
    grower.keep_likeliest();
    chosen = grower.choose_shoots();
  } else {
    team.sync();  // all have read the run before it changes
  }
  grower.lay_out(first_row, chosen);
  return chosen;
}

}  // namespace forerun
