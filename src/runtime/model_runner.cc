#include "runtime/model_runner.h"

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
          .seqs = bucket(limits.max_batch),
          .rows = tree_rows + limits.max_prefill_rows(),
          .logit_rows = tree_rows + limits.prefill_logit_rows(),
          .max_length = limits.max_length,
          .blocks = limits.blocks};
}

RoundMemory::RoundMemory(Arena& arena, const Model& model, const Limits& limits,
                         const std::vector<Token>& eos_tokens)
    : activations(model.make_activations(arena, sizes_of(limits).rows, sizes_of(limits).logit_rows,
                                         limits.max_length)) {
  const auto [slots, max_seqs, max_rows, logit_rows, max_length, blocks] = sizes_of(limits);
  sequences = {.slots = arena.span<Sequence>(slots),
               .tokens = arena.table<Token>(slots, limits.max_length),
               .blocks = arena.table<int>(slots, limits.blocks_per_sequence()),
               .biases = arena.table<TokenBias>(slots, kMaxBiases + limits.suppressed_tokens),
               .eos_tokens = arena.copy_of(eos_tokens),
               .stop_tokens = arena.table<Token>(slots, kMaxStopTokens),
               .predictions = arena.table<Token>(slots, limits.max_length),
               .ngrams = arena.table<std::uint32_t>(
                   slots, limits.drafts.max_nodes > 1 ? ngram_buckets(limits.max_length) : 0)};
  grants = arena.span<BlockGrant>(limits.blocks);
  seqs = arena.span<SequencePlan>(max_seqs);
  trees = arena.span<DraftTree>(max_seqs);
  control = arena.span<DraftControl>(1);
  batch = {.runs = arena.span<SequenceRows>(max_seqs),
           .rows = arena.span<Row>(max_rows),
           .near_cells = arena.table<int>(max_rows, kNearKeys),
           .logit_rows = arena.span<int>(logit_rows),
           .blocks = sequences.blocks,
           .ancestry = {arena.span<int>(model.info().recurrent_layers > 0 ? max_rows : 0)}};
  totals = arena.span<BatchTotals>(1);

  caches = model.stack().allocate_caches(
      arena, {limits.blocks, slots, limits.blocks_per_sequence(),
              limits.window_blocks(model.info().expiring_window()), limits.snapshots});
  samples = arena.span<SampledToken>(logit_rows);
  sample_scratch = arena.raw(model.backend().sample_scratch_bytes(model.info().vocabulary));
  masks = arena.table<std::uint32_t>(logit_rows, ceil_div(model.info().vocabulary, 32));
  outcomes = arena.span<Outcome>(max_seqs);
  scores = arena.span<Score>(logit_rows);
  if (model.tower() == nullptr) return;
  batch.images = sequences.images = images.emplace(arena, *model.tower(), limits).grids();
  sequences.placeholder = model.tower()->config().input.placeholder;
}

std::vector<CacheRegion> regions_of(const RoundMemory& memory, const Drafter* drafter) {
  std::vector<CacheRegion> regions = memory.caches.regions;
  if (drafter != nullptr) std::ranges::copy(drafter->regions(), std::back_inserter(regions));
  return regions;
}

ModelRunner::ModelRunner(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
                         Drafter* drafter, const KvFolder* folder)
    : model_(model),
      backend_(model.backend()),
      drafter_(drafter),
      aux_hidden_states_(drafter != nullptr ? drafter->aux_hidden_states() : AuxHiddenStates()),
      max_tree_rows_(limits.max_tree_rows()),
      arena_(backend_),
      memory_(arena_, model, limits, eos_tokens),
      runs_to_mask_(backend_.allocate_download_target(sizeof(SequenceRows) * limits.max_batch)),
      trees_to_mask_(backend_.allocate_download_target(sizeof(DraftTree) * limits.max_batch)),
      layout_arrived_(backend_.make_fence()) {
  if (limits.tiers.slots != ByKind<int>{})
    mover_.emplace(backend_, OffloadLayout{regions_of(memory_, drafter), limits.tiers.slots}, folder);
  for (HostBuffers& buffers : host_buffers_) {
    buffers = {backend_.allocate_download_target(sizeof(Outcome) * limits.max_batch),
               backend_.allocate_download_target(sizeof(DraftTree) * limits.max_batch),
               backend_.allocate_download_target(sizeof(Score) * memory_.scores.size), backend_.make_fence(),
               backend_.make_timer()};
  }
}

// Enqueues a stage: as a captured graph if this round may use one, and otherwise directly.
void ModelRunner::replay(GraphKey key, auto enqueue_stage) {
  if (!captures_) return enqueue_stage();
  // Bound the draft graphs, since every request may bring a static tree of a new shape.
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

template <class T>
std::span<const T> ModelRunner::download(const Memory& target, DeviceSpan<T> source, int count) {
  if (count > 0) backend_.download(target.get(), source.data, sizeof(T) * count);
  return {static_cast<const T*>(target.get()), static_cast<std::size_t>(count)};
}

void ModelRunner::start(const StepPlan& plan, const PruneTrees& prune) {
  captures_ = is_padded(plan);
  memory_.batch.prefill_rows = 0;
  for (const SequencePlan& seq : plan.seqs) memory_.batch.prefill_rows += seq.prefill_rows;
  memory_.batch.is_small = plan.has_short_contexts && !plan.has_prefill && plan.max_rows <= kSmallRoundRows;
  int forced_exchange = -1;
  if (Ranks* ranks = model_.ranks()) {
    ranks->begin_round({plan.has_prefill, max_tree_rows_, [this] { drafter_->forward_idle(); }});
    if (plan.seqs.empty()) return model_.forward_idle(memory_.activations);
    const int most_rows = std::max(bucket(plan.max_rows), bucket(plan.trees.neural_seqs) * plan.trees.width);
    // Assume W4A8 if the model has such experts or a drafter might. It is the format most likely to use
    // all-to-all, which cannot be captured.
    const ExpertFormat format =
        plan.trees.neural_seqs > 0 || model_.has_w4a8_experts() ? ExpertFormat::kW4A8 : ExpertFormat::kOther;
    if (ranks->forced) forced_exchange = static_cast<int>(*ranks->forced);
    captures_ &= ranks->can_capture(
        most_rows, model_.info().expert_parameters > 0 ? std::optional(format) : std::nullopt);
  }
  FORERUN_CHECK(enqueued_ - collected_ < kMaxInFlight);
  if (enqueued_ == collected_) first_typical_ = std::max(first_typical_, enqueued_ + 1);
  since_start_ = {};
  if (HostWeights* host = backend_.host_weights()) host->refresh_cache();
  HostBuffers& buffers = host_buffers_[enqueued_ % kMaxInFlight];
  buffers.is_timed = plan.has_prefill && buffers.timer != nullptr;
  if (buffers.is_timed) buffers.timer->start();
  // The drafter must store its postponed rows before it drafts, and before their blocks are reassigned or
  // saved.
  postpones_ = drafter_ != nullptr && drafter_->can_postpone() && plan.trees.neural_seqs == 0 &&
               !plan.has_prefill && plan.transfers.disk.empty() &&
               std::ranges::is_permutation(plan.admission_ids, admission_ids_);
  admission_ids_ = plan.admission_ids;
  if (drafter_ != nullptr && !postpones_) drafter_->settle();
  is_padded(plan) ? replay_draft(plan) : run_draft(plan, prune);
  if (plan.has_masks) {
    const auto seqs = static_cast<int>(plan.seqs.size());
    layout_ = {download(runs_to_mask_, memory_.batch.runs, seqs),
               download(trees_to_mask_, memory_.trees, seqs)};
    layout_arrived_->record();
  }
  const ImageRows images = encode_images(plan.images);
  // The cost models know nothing of the tower, or of waiting for copies.
  time_.is_typical = plan.images.tiles.empty() && plan.images.slice.count == 0 &&
                     plan.transfers.restored.empty() && std::ssize(plan.transfers.evicted) <= plan.max_rows;
  replay({kForward, shape_.seqs, shape_.rows, forced_exchange, memory_.batch.is_small ? 1 : 0},
         [&] { forward(images); });
}

Layout ModelRunner::layout() {
  layout_arrived_->wait();
  return layout_;
}

void ModelRunner::mask(const SequenceRows& run, std::span<const std::uint32_t> masks) {
  FORERUN_CHECK(std::ssize(masks) == run.logit_count * mask_words());
  backend_.upload(memory_.masks[run.first_logit].data, masks.data(), masks.size_bytes());
}

void ModelRunner::finish(const StepPlan& plan) {
  if (plan.seqs.empty()) return;
  replay({kFinish, shape_.seqs, shape_.rows, postpones_ ? 1 : 0}, [&] { verify(); });
  if (postpones_) drafter_->postpone(observation());
  const int scored = plan.has_scores ? shape_.logit_rows : 0;
  if (scored > 0) {
    backend_.enqueue(LogprobsOp{memory_.sequences, current_batch(), memory_.outcomes,
                                memory_.activations.logits.first(scored), memory_.scores});
  }
  if (!backend_.traits().runs_ahead()) time_.seconds = since_start_.seconds();
  HostBuffers& buffers = host_buffers_[enqueued_++ % kMaxInFlight];
  const auto seqs = static_cast<int>(plan.seqs.size());
  buffers.result = {
      download(buffers.outcomes, memory_.outcomes, seqs),
      download(buffers.trees, memory_.trees, plan.trees.is_trimmed && plan.trees.has_drafts ? seqs : 0),
      time_, download(buffers.scores, memory_.scores, scored)};
  if (buffers.is_timed) buffers.timer->stop();
  buffers.arrived->record();
}

void ModelRunner::replay_draft(const StepPlan& plan) {
  shape_ = {bucket(static_cast<int>(plan.seqs.size())), bucket(plan.max_rows), bucket(plan.max_rows)};
  time_ = {.rows = shape_.rows};
  TreeBounds bounds = plan.trees;
  bounds.neural_seqs = bucket(bounds.neural_seqs);
  apply(plan);
  const auto enqueue_stage = [&] {
    draft(bounds);
    size_runs(bounds);
  };
  if (bounds.has_drafts && drafter_->runs_on_host()) return enqueue_stage();
  replay({kDraft, shape_.seqs, bounds.has_drafts ? 1 : 0, bounds.neural_seqs, bounds.depth, bounds.width},
         enqueue_stage);
}

void ModelRunner::run_draft(const StepPlan& plan, const PruneTrees& prune) {
  shape_ = {static_cast<int>(plan.seqs.size()), plan.max_rows, plan.max_logit_rows};
  time_ = {};
  apply(plan);
  const DraftWork work = draft(plan.trees);
  if (backend_.traits().runs_ahead()) return size_runs(plan.trees);

  const double draft_seconds = work.seqs > 0 ? since_start_.seconds() : 0;
  const std::span trees(memory_.trees.data, plan.seqs.size());
  if (plan.has_masks && prune) prune(trees);
  if (plan.trees.is_trimmed) upload_control(plan, rows_for(plan, trees));
  size_runs(plan.trees);
  shape_ = {shape_.seqs, memory_.totals[0].rows, memory_.totals[0].logits};
  time_ = {shape_.rows, work, draft_seconds};
}

RoundResult ModelRunner::collect() {
  const HostBuffers& buffers = host_buffers_[collected_ % kMaxInFlight];
  buffers.arrived->wait();
  RoundResult result = buffers.result;
  if (backend_.traits().runs_ahead()) {
    result.time.seconds = std::exchange(since_arrival_, {}).seconds();
    result.time.is_typical &= collected_ >= first_typical_;
  }
  if (buffers.is_timed) {
    result.time.seconds = buffers.timer->seconds();
    // The first round loads the kernels.
    result.time.is_typical = collected_ > 0 && buffers.result.time.is_typical;
  }
  ++collected_;
  return result;
}

void ModelRunner::admit(const Admission& admission) {
  const auto& [id, slot, request, cached, snapshot, snapshot_points] = admission;
  const Sequences& sequences = memory_.sequences;
  const Sequence sequence{.length = static_cast<int>(request->tokens.size()),
                          .cached = cached,
                          .prompt_length = request->prompt_length,
                          .max_length = request->max_length,
                          .sampling = request->sampling,
                          .predicted = static_cast<int>(request->prediction.size())};
  backend_.upload(sequences.slots.data + slot, &sequence, sizeof sequence);
  upload(backend_, sequences.tokens[slot], request->tokens);
  upload(backend_, sequences.biases[slot], request->biases);
  upload(backend_, sequences.stop_tokens[slot], request->stop_tokens);
  upload(backend_, sequences.predictions[slot], request->prediction);
  if (memory_.images) memory_.images->admit(slot, request->images.tiles);
  if (drafter_ != nullptr) drafter_->admit(slot, request->tokens, request->sampling, request->tree);

  const RecurrentCache& recurrent = memory_.caches.recurrent;
  if (recurrent.snapshot_points.width > 0)
    backend_.upload(recurrent.snapshot_points[slot].data, snapshot_points.data(), sizeof snapshot_points);
  if (snapshot >= 0) copy_state(recurrent.slots + snapshot, slot);
}

void ModelRunner::copy_state(int from, int to) {
  const Matrix states = memory_.caches.recurrent.states;
  backend_.enqueue(CopyStateOp{states.from(from), states.from(to).first(1)});
}

// A shared block is granted to several slots, so there may be more grants than blocks.
void ModelRunner::grant(const std::vector<BlockGrant>& grants, DeviceTable<int> table) {
  for (int first = 0; first < std::ssize(grants); first += memory_.grants.size) {
    const int count = std::min(static_cast<int>(grants.size()) - first, memory_.grants.size);
    backend_.upload(memory_.grants.data, &grants[first], sizeof(BlockGrant) * count);
    backend_.enqueue(AssignBlocksOp{memory_.grants.first(count), table});
  }
}

ImageRows ModelRunner::encode_images(const ImagePlan& plan) {
  if (!memory_.images || (plan.runs.empty() && plan.slice.count == 0)) return {};
  const ImageRows rows = memory_.images->encode(plan);
  return plan.runs.empty() ? ImageRows{} : rows;
}

void ModelRunner::run_between_rounds(const StepPlan& plan) {
  if (drafter_ != nullptr) drafter_->settle();
  update_caches(plan);
  if (plan.images.slice.count == 0) return;
  encode_images(plan.images);
  // Without a wait, all slices would queue up on the device, ahead of any new request.
  const std::unique_ptr<Fence> done = backend_.make_fence();
  done->record();
  done->wait();
}

void ModelRunner::update_caches(const StepPlan& plan) {
  if (mover_) mover_->spill(plan.transfers);
  for (const auto [slot, snapshot] : plan.saves) copy_state(slot, memory_.caches.recurrent.slots + snapshot);
  if (mover_ && !plan.transfers.restored.empty()) mover_->restore(plan.transfers);
  for (const Admission& admission : plan.admissions) admit(admission);
  grant(plan.grants, memory_.sequences.blocks);
  grant(plan.window_grants, memory_.caches.window_blocks);
}

void ModelRunner::apply(const StepPlan& plan) {
  update_caches(plan);
  std::vector<SequencePlan> padded = plan.seqs;
  padded.resize(shape_.seqs);
  upload(backend_, memory_.seqs, padded);
  if (plan.trees.is_trimmed) upload_control(plan, plan.draft_rows);
  if (plan.lag > 0) drafter_->catch_up(proposal_for(plan.trees.neural_seqs, plan.trees), plan.lag);
}

void ModelRunner::upload_control(const StepPlan& plan, int draft_rows) {
  DraftControl control = plan.control;
  control.draft_rows = draft_rows;
  backend_.upload(memory_.control.data, &control, sizeof control);
}

Proposal ModelRunner::proposal_for(int seqs, TreeBounds bounds) const {
  return {memory_.sequences, memory_.seqs.first(seqs), memory_.trees, memory_.control, bounds,
          memory_.caches};
}

DraftWork ModelRunner::draft(TreeBounds bounds) {
  backend_.enqueue(InitTreesOp{memory_.sequences, memory_.seqs.first(shape_.seqs), memory_.trees});
  return bounds.has_drafts ? drafter_->propose(proposal_for(shape_.seqs, bounds)) : DraftWork{};
}

void ModelRunner::size_runs(TreeBounds bounds) {
  const DeviceSpan<SequencePlan> planned = memory_.seqs.first(shape_.seqs);
  const DeviceSpan<SequenceRows> runs = memory_.batch.runs.first(shape_.seqs);
  if (bounds.has_drafts && bounds.is_trimmed)
    backend_.enqueue(TrimTreesOp{planned, memory_.trees, memory_.control});
  backend_.enqueue(CountRowsOp{memory_.sequences, planned, memory_.trees, runs});
  backend_.enqueue(PlaceRowsOp{runs, memory_.totals});
}

void ModelRunner::forward(const ImageRows& images) {
  const Batch batch = current_batch();
  backend_.enqueue(BuildBatchOp{memory_.sequences, memory_.trees, memory_.totals, batch});
  model_.forward(batch, memory_.caches, memory_.activations, aux_hidden_states_, images);
}

void ModelRunner::verify() {
  const Batch batch = current_batch();
  if (shape_.logit_rows > 0) {
    const Matrix logits = memory_.activations.logits.first(shape_.logit_rows);
    backend_.enqueue(SampleOp{memory_.sequences, batch, memory_.trees, logits, memory_.samples,
                              memory_.sample_scratch, memory_.masks});
  }
  backend_.enqueue(
      AcceptTokensOp{memory_.sequences, batch.runs, memory_.trees, memory_.samples, memory_.outcomes});
  if (drafter_ == nullptr) return;
  model_.commit(memory_.caches, batch, memory_.activations, memory_.outcomes);
  if (!postpones_) drafter_->observe(observation());
}

Observation ModelRunner::observation() const {
  return {memory_.sequences, current_batch(), memory_.trees, memory_.outcomes};
}

Batch ModelRunner::current_batch() const {
  Batch batch = memory_.batch;
  batch.runs = batch.runs.first(shape_.seqs);
  batch.rows = batch.rows.first(shape_.rows);
  batch.logit_rows = batch.logit_rows.first(shape_.logit_rows);
  return batch;
}

}  // namespace forerun
