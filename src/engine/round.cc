#include "engine/round.h"

#include <algorithm>

namespace forerun {
namespace {

constexpr std::size_t kMaxGraphs = 512;

enum Stage { kDraft, kForward, kFinish };

// The size of the graph that serves `count` turns or rows.
int bucket(int count) {
  if (count <= 2) return count;
  return round_up(count, count <= 4 ? 4 : count <= 64 ? 8 : count <= 256 ? 32 : 128);
}

}  // namespace

RoundSizes sizes_of(const Limits& limits) {
  const int tree_rows = bucket(limits.max_tree_rows());
  return {.slots = limits.max_batch,
          .turns = bucket(limits.max_batch),
          .rows = tree_rows + limits.prompt_chunk,
          .logit_rows = tree_rows + std::min(limits.max_batch, limits.prompt_chunk),
          .max_length = limits.max_length,
          .blocks = limits.blocks};
}

RoundMemory::RoundMemory(Arena& arena, const Model& model, const Limits& limits,
                         const std::vector<Token>& eos_tokens)
    : activations(model.make_activations(arena, sizes_of(limits).rows, sizes_of(limits).logit_rows,
                                         limits.max_length)) {
  const auto [slots, max_turns, max_rows, logit_rows, max_length, blocks] = sizes_of(limits);
  sequences = {.slots = arena.span<Sequence>(slots),
               .tokens = arena.table<Token>(slots, limits.max_length),
               .blocks = arena.table<int>(slots, limits.blocks_per_sequence()),
               .biases = arena.table<TokenBias>(slots, kMaxBiases),
               .eos_tokens = arena.copy_of(eos_tokens)};
  grants = arena.span<BlockGrant>(limits.blocks);
  turns = arena.span<Turn>(max_turns);
  trees = arena.span<DraftTree>(max_turns);
  batch = {.runs = arena.span<Run>(max_turns),
           .rows = arena.span<Row>(max_rows),
           .near_cells = arena.table<int>(max_rows, kNearKeys),
           .logit_rows = arena.span<int>(logit_rows),
           .blocks = sequences.blocks};
  totals = arena.span<BatchTotals>(1);

  cache = model.make_cache(arena, limits.blocks);
  picks = arena.span<Pick>(logit_rows);
  pick_scratch = arena.raw(model.backend().pick_scratch_bytes(model.config().vocabulary));
  outcomes = arena.span<Outcome>(max_turns);
}

Rounds::Rounds(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
               Drafter* drafter)
    : model_(model),
      backend_(model.backend()),
      drafter_(drafter),
      taps_(drafter != nullptr ? drafter->taps() : Taps()),
      arena_(backend_),
      memory_(arena_, model, limits, eos_tokens) {
  for (Landing& landing : landings_) {
    landing = {backend_.allocate_download_target(sizeof(Outcome) * limits.max_batch), backend_.make_fence()};
  }
}

template <class Enqueue>
void Rounds::replay(GraphKey key, Enqueue enqueue_stage) {
  // Requests that bring trees of their own could otherwise add graphs without end.
  if (graphs_.size() >= kMaxGraphs && !graphs_.contains(key)) graphs_.clear();
  Graph& graph = graphs_[key];
  if (!graph) graph = backend_.capture(enqueue_stage);
  graph();
}

void Rounds::enqueue(const StepPlan& plan) {
  FORERUN_CHECK(enqueued_ - collected_ < kMaxInFlight);
  const auto turns = static_cast<int>(plan.turns.size());
  if (backend_.traits().queued && !plan.has_prompts) {
    const Shape shape{bucket(turns), bucket(plan.max_rows), bucket(plan.max_rows)};
    apply(plan, shape.turns);
    replay({kDraft, shape.turns, plan.trees.dynamic_nodes, plan.trees.static_depth, plan.trees.static_width},
           [&] { draft(shape.turns, plan.trees); });
    replay({kForward, shape.turns, shape.rows}, [&] { forward(shape); });
    replay({kFinish, shape.turns, shape.rows}, [&] { finish(shape); });
  } else {
    Shape shape{turns, plan.max_rows, plan.max_logit_rows};
    apply(plan, turns);
    draft(turns, plan.trees);
    if (!backend_.traits().queued) shape = {turns, memory_.totals[0].rows, memory_.totals[0].logits};
    forward(shape);
    finish(shape);
  }
  const Landing& landing = landings_[enqueued_++ % kMaxInFlight];
  backend_.download(landing.outcomes.get(), memory_.outcomes.data, sizeof(Outcome) * turns);
  landing.arrived->record();
}

const Outcome* Rounds::collect() {
  const Landing& landing = landings_[collected_++ % kMaxInFlight];
  landing.arrived->wait();
  return static_cast<const Outcome*>(landing.outcomes.get());
}

void Rounds::apply(const StepPlan& plan, int turns) {
  const Sequences& sequences = memory_.sequences;
  for (const auto& [id, slot, job] : plan.admissions) {
    const Sequence sequence{.length = static_cast<int>(job->tokens.size()),
                            .prompt_length = job->prompt_length,
                            .max_length = job->max_length,
                            .sampling = job->sampling};
    backend_.upload(sequences.slots.data + slot, &sequence, sizeof sequence);
    upload(backend_, sequences.tokens[slot], job->tokens);
    upload(backend_, sequences.biases[slot], job->biases);
    if (drafter_ != nullptr) drafter_->admit(slot, job->tokens, job->sampling, job->tree);
  }
  upload(backend_, memory_.grants, plan.grants);
  if (!plan.grants.empty())
    backend_.run(GrantBlock{memory_.grants, sequences.blocks}, static_cast<int>(plan.grants.size()));
  std::vector<Turn> padded = plan.turns;
  padded.resize(turns);
  upload(backend_, memory_.turns, padded);
}

void Rounds::draft(int turns, TreeBounds bounds) {
  const DeviceSpan<Turn> planned = memory_.turns.first(turns);
  const DeviceSpan<Run> runs = memory_.batch.runs.first(turns);
  backend_.run(PlantRoot{memory_.sequences, planned, memory_.trees}, turns);
  if (bounds.has_drafts()) drafter_->propose({memory_.sequences, planned, memory_.trees, bounds});
  backend_.run(SizeRun{memory_.sequences, planned, memory_.trees, runs}, turns);
  backend_.run(PlaceRun{runs, memory_.totals}, turns);
}

void Rounds::forward(Shape shape) {
  const Batch batch = batch_of(shape);
  backend_.run(LayOutRow{memory_.sequences, memory_.trees, memory_.totals, batch}, shape.rows);
  model_.forward(batch, memory_.cache, memory_.activations, taps_);
}

void Rounds::finish(Shape shape) {
  const Batch batch = batch_of(shape);
  if (shape.logit_rows > 0) {
    const Matrix logits = memory_.activations.logits.first(shape.logit_rows);
    backend_.pick({memory_.sequences, batch, memory_.trees, logits, memory_.picks, memory_.pick_scratch});
  }
  backend_.run(Commit{memory_.sequences, batch.runs, memory_.trees, memory_.picks, memory_.outcomes},
               shape.turns);
  if (drafter_ == nullptr) return;
  backend_.move_kv(memory_.cache, batch, memory_.outcomes);
  drafter_->observe({memory_.sequences, batch, memory_.trees, memory_.outcomes});
}

Batch Rounds::batch_of(Shape shape) const {
  Batch batch = memory_.batch;
  batch.runs = batch.runs.first(shape.turns);
  batch.rows = batch.rows.first(shape.rows);
  batch.logit_rows = batch.logit_rows.first(shape.logit_rows);
  return batch;
}

}  // namespace forerun
