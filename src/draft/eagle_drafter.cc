#include "draft/eagle_drafter.h"

#include <algorithm>

namespace forerun {
namespace {

// A queued back end runs every level whatever it holds. The others stop when no node is likely enough to pay
// for another pass over the drafter's weights, and so may go deeper.
constexpr int kQueuedDepth = 5;
constexpr int kImmediateDepth = 8;
constexpr float kShootChance = 0.25F;
static_assert(kImmediateDepth <= kNearKeys);

constexpr int kDynamicWidth = 8;

}  // namespace

EagleMemory::EagleMemory(Arena& arena, const EagleModel& model, const RoundSizes& sizes)
    : max_tree_rows(std::clamp(sizes.logit_rows, sizes.turns, sizes.turns * kNearKeys)),
      activations(model.make_activations(arena, std::max(sizes.rows, max_tree_rows), max_tree_rows,
                                         sizes.max_length)),
      cache(model.layers().make_cache(arena, sizes.blocks)) {
  const int rows = activations.embedded.rows;
  const int hidden = model.layers().config.hidden;
  features = arena.matrix(DType::kF32, sizes.rows, activations.taps.cols);
  for (Matrix& stream : streams) stream = arena.matrix(DType::kF32, rows, hidden);
  roots = arena.matrix(DType::kF32, sizes.slots, hidden);
  batch = {.runs = arena.span<Run>(sizes.turns),
           .rows = arena.span<Row>(rows),
           .near_cells = arena.table<int>(rows, kNearKeys)};
  totals = arena.span<BatchTotals>(1);
  sources = arena.span<int>(rows);
  root_slots = arena.span<int>(rows);
  mask_runs = arena.span<Run>(sizes.turns);
  shapes = arena.span<TreeShape>(sizes.slots);
  growths = arena.span<Growth>(sizes.turns);
  guesses = arena.table<Guess>(max_tree_rows, kMaxGuesses);
}

EagleDrafter::EagleDrafter(const EagleModel& model, const RoundSizes& sizes, bool with_lookup)
    : model_(model),
      backend_(model.target().backend()),
      arena_(backend_),
      memory_(arena_, model, sizes),
      with_lookup_(with_lookup) {}

Batch EagleDrafter::batch_of(const Sequences& sequences, int turns, int rows) const {
  return {.runs = memory_.batch.runs.first(turns),
          .rows = memory_.batch.rows.first(rows),
          .near_cells = memory_.batch.near_cells,
          .blocks = sequences.blocks};
}

void EagleDrafter::admit(int slot, std::span<const Token>, const Sampling&, const TreeShape& shape) {
  backend_.upload(memory_.shapes.data + slot, &shape, sizeof shape);
}

void EagleDrafter::guess(const Sequences& sequences, const Batch& batch, Matrix outputs,
                         DeviceSpan<int> sources) {
  const Matrix logits = model_.predict(outputs, batch.rows.size, sources, memory_.activations);
  backend_.guess({sequences, batch, logits, model_.tokens(), memory_.guesses});
}

void EagleDrafter::guess_in_parallel(const Proposal& proposal, int steps) {
  Batch batch = batch_of(proposal.sequences, proposal.turns.size, proposal.turns.size * steps);
  batch.runs = memory_.mask_runs.first(batch.runs.size);
  const Matrix stream = memory_.streams[0].first(batch.rows.size);
  backend_.run(LayOutMasks{proposal.sequences, proposal.turns, proposal.trees, model_.config().mask_token,
                           steps, batch, memory_.sources},
               stream.rows);
  model_.read_target(model_.mask_features(), memory_.sources, stream, memory_.activations);
  model_.forward(batch, memory_.cache, stream, memory_.activations);
  guess(proposal.sequences, batch, stream, {});
}

void EagleDrafter::propose(const Proposal& proposal) {
  const auto& [sequences, turns, trees, bounds] = proposal;
  const bool queued = backend_.traits().queued;
  const bool parallel = model_.config().is_parallel();
  const int rows_each = memory_.max_tree_rows / turns.size;
  const int dynamic_depth =
      std::min(queued || parallel ? kQueuedDepth : kImmediateDepth, bounds.dynamic_nodes - 1);
  const int last_depth =
      std::min(std::max(dynamic_depth, bounds.static_depth), parallel ? rows_each + 1 : kNearKeys);
  const int width = std::min(
      std::max(std::clamp(bounds.dynamic_nodes / 4, 1, kDynamicWidth), bounds.static_width), rows_each);
  if (with_lookup_) backend_.lookup({sequences, turns, trees});

  const Batch roots = batch_of(sequences, turns.size, turns.size);
  backend_.run(StartGrowth{sequences, turns, trees, memory_.shapes, memory_.growths, roots, memory_.sources},
               turns.size);
  guess(sequences, roots, memory_.roots, memory_.sources);
  GrowJob job{.turns = turns,
              .trees = trees,
              .shapes = memory_.shapes,
              .growths = memory_.growths,
              .guesses = memory_.guesses,
              .shoot_chance = queued || parallel ? 0 : kShootChance,
              .batch = batch_of(sequences, turns.size, turns.size * width),
              .sources = memory_.sources};
  Matrix outputs = memory_.roots;
  for (job.depth = 1;; ++job.depth) {
    job.width = job.depth < last_depth ? width : 0;
    const int rows = backend_.grow(job);
    if (rows == 0) return;
    if (parallel) {
      job.mask_steps = last_depth - 1;
      if (job.depth == 1) guess_in_parallel(proposal, job.mask_steps);
      continue;
    }
    const Batch batch = batch_of(sequences, turns.size, rows);
    const Matrix stream = memory_.streams[job.depth % 2].first(rows);
    model_.read_parents(outputs, memory_.sources, stream);
    model_.forward(batch, memory_.cache, stream, memory_.activations);
    guess(sequences, batch, outputs = stream, {});
  }
}

void EagleDrafter::observe(const Observation& observation) {
  const DeviceSpan<Run> verified = observation.batch.runs;
  const DeviceSpan<Run> runs = memory_.batch.runs.first(verified.size);
  backend_.run(SizeCatchUp{verified, observation.outcomes, runs}, runs.size);
  backend_.run(PlaceRun{runs, memory_.totals}, runs.size);
  const int rows = backend_.traits().queued ? observation.batch.rows.size : memory_.totals[0].rows;
  const Batch batch = batch_of(observation.sequences, runs.size, rows);
  Sequences shifted = observation.sequences;
  ++shifted.tokens.data;
  backend_.run(LayOutRow{shifted, observation.trees, memory_.totals, batch}, rows);
  backend_.run(TraceCatchUp{verified, observation.outcomes, batch, memory_.sources, memory_.root_slots},
               rows);

  const Matrix stream = memory_.streams[0].first(rows);
  model_.read_target(memory_.features, memory_.sources, stream, memory_.activations);
  model_.forward(batch, memory_.cache, stream, memory_.activations);
  backend_.rms_norm(stream, {}, memory_.roots, {.to = memory_.root_slots.first(rows)});
}

}  // namespace forerun
