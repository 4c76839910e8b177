#include "engine/round.h"

#include <algorithm>
#include <utility>

namespace forerun {
namespace {

constexpr int kMaxDraftGraphs = 256;

enum Stage { kDraft, kForward, kFinish };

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
  steering = arena.span<Steering>(1);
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
               Drafter* drafter, const Controller* controller)
    : model_(model),
      backend_(model.backend()),
      drafter_(drafter),
      controller_(controller),
      taps_(drafter != nullptr ? drafter->taps() : Taps()),
      arena_(backend_),
      memory_(arena_, model, limits, eos_tokens) {
  for (Landing& landing : landings_) {
    landing = {backend_.allocate_download_target(sizeof(Outcome) * limits.max_batch),
               backend_.allocate_download_target(sizeof(DraftTree) * limits.max_batch),
               backend_.make_fence()};
  }
}

template <class Enqueue>
void Rounds::replay(GraphKey key, Enqueue enqueue_stage) {
  // Requests that bring trees of their own could otherwise add graphs without end.
  if (key[0] == kDraft && !graphs_.contains(key)) {
    const auto others = graphs_.lower_bound({kForward});
    if (std::distance(graphs_.begin(), others) >= kMaxDraftGraphs) graphs_.erase(graphs_.begin(), others);
  }
  Graph& graph = graphs_[key];
  if (!graph) {
    graph = backend_.capture(enqueue_stage);
    first_typical_ = enqueued_ + 2;
  }
  graph();
}

void Rounds::enqueue(const StepPlan& plan) {
  FORERUN_CHECK(enqueued_ - collected_ < kMaxInFlight);
  if (enqueued_ == collected_) first_typical_ = std::max(first_typical_, enqueued_ + 1);
  const RoundTime time = backend_.traits().queued && !plan.has_prompts ? replay_round(plan) : run_round(plan);
  Landing& landing = landings_[enqueued_++ % kMaxInFlight];
  const std::size_t turns = plan.turns.size();
  const std::size_t trees = plan.trees.is_trimmed && plan.trees.has_drafts ? turns : 0;
  backend_.download(landing.outcomes.get(), memory_.outcomes.data, sizeof(Outcome) * turns);
  if (trees > 0) backend_.download(landing.trees.get(), memory_.trees.data, sizeof(DraftTree) * trees);
  landing.result = {{static_cast<const Outcome*>(landing.outcomes.get()), turns},
                    {static_cast<const DraftTree*>(landing.trees.get()), trees},
                    time};
  landing.arrived->record();
}

RoundTime Rounds::replay_round(const StepPlan& plan) {
  const Shape shape{bucket(static_cast<int>(plan.turns.size())), bucket(plan.max_rows),
                    bucket(plan.max_rows)};
  TreeBounds bounds = plan.trees;
  bounds.neural_turns = bucket(bounds.neural_turns);
  apply(plan, shape.turns);
  replay({kDraft, shape.turns, bounds.has_drafts ? 1 : 0, bounds.neural_turns, bounds.depth, bounds.width},
         [&] {
           draft(shape.turns, bounds);
           size_runs(shape.turns, bounds);
         });
  replay({kForward, shape.turns, shape.rows}, [&] { forward(shape); });
  replay({kFinish, shape.turns, shape.rows}, [&] { finish(shape); });
  return {.rows = shape.rows};
}

RoundTime Rounds::run_round(const StepPlan& plan) {
  const Stopwatch watch;
  Shape shape{static_cast<int>(plan.turns.size()), plan.max_rows, plan.max_logit_rows};
  const bool queued = backend_.traits().queued;
  apply(plan, shape.turns);
  const DraftWork work = draft(shape.turns, plan.trees);
  const double draft_seconds = work.turns > 0 ? watch.seconds() : 0;
  if (!queued && plan.trees.is_trimmed)
    steer(controller_->rows_for(plan, {memory_.trees.data, plan.turns.size()}));
  size_runs(shape.turns, plan.trees);
  if (!queued) shape = {shape.turns, memory_.totals[0].rows, memory_.totals[0].logits};
  forward(shape);
  finish(shape);
  return queued ? RoundTime{} : RoundTime{shape.rows, work, draft_seconds, watch.seconds()};
}

RoundResult Rounds::collect() {
  const Landing& landing = landings_[collected_ % kMaxInFlight];
  landing.arrived->wait();
  RoundResult result = landing.result;
  if (backend_.traits().queued) {
    result.time.seconds = std::exchange(since_arrival_, {}).seconds();
    result.time.is_typical = collected_ >= first_typical_;
  }
  ++collected_;
  return result;
}

void Rounds::apply(const StepPlan& plan, int turns) {
  const Sequences& sequences = memory_.sequences;
  for (const auto& [id, slot, job, cached] : plan.admissions) {
    const Sequence sequence{.length = static_cast<int>(job->tokens.size()),
                            .cached = cached,
                            .prompt_length = job->prompt_length,
                            .max_length = job->max_length,
                            .sampling = job->sampling};
    backend_.upload(sequences.slots.data + slot, &sequence, sizeof sequence);
    upload(backend_, sequences.tokens[slot], job->tokens);
    upload(backend_, sequences.biases[slot], job->biases);
    if (drafter_ != nullptr) drafter_->admit(slot, job->tokens, job->sampling, job->tree);
  }
  // A shared block is granted to several slots, so there may be more grants than blocks.
  for (int first = 0; first < std::ssize(plan.grants); first += memory_.grants.size) {
    const int count = std::min(static_cast<int>(plan.grants.size()) - first, memory_.grants.size);
    backend_.upload(memory_.grants.data, &plan.grants[first], sizeof(BlockGrant) * count);
    backend_.run(GrantBlock{memory_.grants, sequences.blocks}, count);
  }
  std::vector<Turn> padded = plan.turns;
  padded.resize(turns);
  upload(backend_, memory_.turns, padded);
  if (plan.trees.is_trimmed) steer(plan.draft_rows);
  if (plan.lag > 0) drafter_->catch_up(proposal_for(plan.trees.neural_turns, plan.trees), plan.lag);
}

void Rounds::steer(int draft_rows) {
  Steering steering = controller_->steering();
  steering.draft_rows = draft_rows;
  backend_.upload(memory_.steering.data, &steering, sizeof steering);
}

Proposal Rounds::proposal_for(int turns, TreeBounds bounds) const {
  return {memory_.sequences, memory_.turns.first(turns), memory_.trees, memory_.steering, bounds,
          memory_.cache};
}

DraftWork Rounds::draft(int turns, TreeBounds bounds) {
  backend_.run(PlantRoot{memory_.sequences, memory_.turns, memory_.trees}, turns);
  return bounds.has_drafts ? drafter_->propose(proposal_for(turns, bounds)) : DraftWork{};
}

void Rounds::size_runs(int turns, TreeBounds bounds) {
  const DeviceSpan<Turn> planned = memory_.turns.first(turns);
  const DeviceSpan<Run> runs = memory_.batch.runs.first(turns);
  if (bounds.has_drafts && bounds.is_trimmed) backend_.trim({planned, memory_.trees, memory_.steering});
  backend_.run(SizeRun{memory_.sequences, planned, memory_.trees, runs}, turns);
  backend_.run(PlaceRuns{runs, memory_.totals}, turns);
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
