#include "runtime/model_runner.h"

#include <algorithm>
#include <utility>

namespace forerun {
namespace {

constexpr int kMaxDraftGraphs = 256;

enum Step { kDraft, kForward, kFinish };

// With a KvShard, each of the scheduler's blocks is several of kBlockTokens.
std::vector<BlockGrant> in_usual_blocks(const std::vector<BlockGrant>& grants, int parts) {
  std::vector<BlockGrant> usual;
  for (const auto& [slot, index, block] : grants) {
    for (int i = 0; i < parts; ++i) usual.push_back({slot, index * parts + i, block * parts + i});
  }
  return usual;
}

}  // namespace

ModelRunner::ModelRunner(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
                         Drafter* drafter, const KvFolder* folder)
    : model_(model),
      backend_(model.backend()),
      drafter_(drafter),
      max_tree_rows_(limits.max_tree_rows()),
      arena_(backend_),
      memory_(arena_, model, limits, eos_tokens) {
  for (Lane& lane : memory_.lanes) {
    if (drafter != nullptr && model.is_last_stage()) lane.aux = drafter->aux_hidden_states();
  }
  if (limits.tiers.slots != ByKind<int>{})
    mover_.emplace(backend_, OffloadLayout{regions_of(memory_, drafter), limits.tiers.slots}, folder);
  const auto target = [&](std::size_t size) {
    return backend_.allocate_download_target(size * limits.max_batch);
  };
  // Without a pipeline, a back end that runs ahead has two rounds in flight.
  for (int i = 0; i < std::max(limits.stages, 2); ++i) {
    rounds_.push_back({target(sizeof(Outcome)), target(sizeof(DraftTree)),
                       backend_.allocate_download_target(sizeof(Score) * memory_.scores.size),
                       backend_.make_fence(), target(sizeof(SequenceRows)), target(sizeof(DraftTree)),
                       backend_.make_fence(), backend_.make_timer()});
  }
}

// Enqueues a step: as a captured graph if the round may use one, and otherwise directly. In a pipeline, the
// steps before and after the layers wait for other stages.
void ModelRunner::replay(const Round& round, GraphKey key, auto enqueue_step) {
  if (!round.captures || (model_.stages() > 1 && key[0] != kForward)) return enqueue_step();
  // Bound the draft graphs, since every request may bring a static tree of a new shape.
  if (key[0] == kDraft && !graphs_.contains(key)) {
    const auto others = graphs_.lower_bound({kForward});
    if (std::distance(graphs_.begin(), others) >= kMaxDraftGraphs) graphs_.erase(graphs_.begin(), others);
  }
  Graph& graph = graphs_[key];
  if (!graph) {
    graph = backend_.capture(enqueue_step);
    first_typical_ = started_ + 1;
  }
  graph();
}

template <class T>
std::span<const T> ModelRunner::download(const Memory& target, DeviceSpan<T> source, int count) {
  if (count > 0) backend_.download(target.get(), source.data, sizeof(T) * count);
  return {static_cast<const T*>(target.get()), static_cast<std::size_t>(count)};
}

void ModelRunner::begin_round_on_ranks(bool has_prefill) {
  if (Ranks* ranks = model_.ranks())
    ranks->begin_round({has_prefill, max_tree_rows_, [this] { drafter_->forward_idle(); }});
}

bool ModelRunner::can_capture(const StepPlan& plan) const {
  if (model_.ranks() == nullptr) return true;
  const int most_rows = std::max(bucket(plan.max_rows), bucket(plan.trees.neural_seqs) * plan.trees.width);
  // Assume W4A8 if the model has such experts or a drafter might. It is the format most likely to use
  // all-to-all, which cannot be captured.
  const ExpertFormat format =
      plan.trees.neural_seqs > 0 || model_.has_w4a8_experts() ? ExpertFormat::kW4A8 : ExpertFormat::kOther;
  return model_.ranks()->can_capture(
      most_rows, model_.info().expert_parameters > 0 ? std::optional(format) : std::nullopt);
}

void ModelRunner::start(const StepPlan& plan, const PruneTrees& prune) {
  begin_round_on_ranks(plan.has_prefill);
  if (plan.seqs.empty()) return model_.forward_idle(memory_.lanes[0].activations);
  FORERUN_CHECK(started_ - collected_ < rounds_.size());
  if (started_ == collected_ && model_.stages() == 1) first_typical_ = std::max(first_typical_, started_ + 1);
  const bool is_padded = backend_.traits().runs_ahead() && !plan.has_prefill;
  Round& round = round_at(started_);
  round.lane = static_cast<int>(started_++ % memory_.lanes.size());
  round.stages_reached = 0;
  round.seqs = static_cast<int>(plan.seqs.size());
  round.has_prefill = plan.has_prefill;
  round.has_scores = plan.has_scores && model_.is_last_stage();
  round.reports_trees = plan.trees.is_trimmed && plan.trees.has_drafts;
  round.captures = is_padded && can_capture(plan);
  round.since_start = {};
  if (round.is_timed()) round.timer->start();
  if (HostWeights* host = backend_.host_weights()) host->refresh_cache();
  // The drafter must store its postponed rows before it drafts, and before their blocks are reassigned or
  // saved.
  postpones_ = drafter_ != nullptr && drafter_->can_postpone() && plan.trees.neural_seqs == 0 &&
               !plan.has_prefill && plan.transfers.disk.empty() && model_.stages() == 1 &&
               std::ranges::is_permutation(plan.admission_ids, admission_ids_);
  admission_ids_ = plan.admission_ids;
  if (drafter_ != nullptr && !postpones_) drafter_->settle();
  is_padded ? replay_draft(plan, round) : run_draft(plan, prune, round);

  const Lane& lane = lane_of(round);
  Batch& batch = round.batch = lane.batch;
  batch.runs = batch.runs.first(round.shape.seqs);
  batch.rows = batch.rows.first(round.shape.rows);
  batch.logit_rows = batch.logit_rows.first(round.shape.logit_rows);
  for (const SequencePlan& seq : plan.seqs) batch.prefill_rows += seq.prefill_rows;
  batch.is_small = plan.has_short_contexts && !plan.has_prefill && plan.max_rows <= kSmallRoundRows;
  if (plan.has_masks) {
    round.layout = {download(round.runs_to_mask, batch.runs, round.seqs),
                    download(round.trees_to_mask, lane.trees, round.seqs)};
    round.layout_arrived->record();
  }
  round.images = encode_images(plan.images);
  // The cost models know nothing of the tower, or of waiting for copies.
  round.result.time.is_typical = plan.images.tiles.empty() && plan.images.slice.count == 0 &&
                                 plan.transfers.restored.empty() &&
                                 std::ssize(plan.transfers.evicted) <= plan.max_rows;
  if (model_.stages() == 1) return forward(round);
  build_batch(round);
  model_.embed(batch, memory_.caches, lane.activations, round.images);
}

void ModelRunner::advance() {
  const int stage = model_.pipeline()->stage();
  Model::Passing leaving;
  Model::Passing arriving;
  const Round* arrived = nullptr;
  for (std::size_t number = finished_; number < started_; ++number) {
    Round& round = round_at(number);
    const Model::Passing passing{round.shape.rows, &lane_of(round).activations, lane_of(round).aux.features};
    const int next_stage = round.stages_reached++;
    if (next_stage == (stage + 1) % model_.stages()) leaving = passing;
    if (next_stage != stage) continue;
    arriving = passing;
    arrived = &round;
  }
  model_.pass_on(leaving, arriving);
  if (arrived == nullptr) return;
  begin_round_on_ranks(arrived->has_prefill);
  forward(*arrived);
}

bool ModelRunner::is_ready() const {
  return model_.stages() == 1 || rounds_[finished_ % rounds_.size()].stages_reached == model_.stages();
}

Layout ModelRunner::layout() {
  const Round& round = round_at(finished_);
  round.layout_arrived->wait();
  return round.layout;
}

void ModelRunner::mask(const SequenceRows& run, std::span<const std::uint32_t> masks) {
  FORERUN_CHECK(std::ssize(masks) == run.logit_count * mask_words());
  backend_.upload(memory_.masks[run.first_logit].data, masks.data(), masks.size_bytes());
}

void ModelRunner::finish() {
  if (finished_ == started_) return;  // the replica is idle
  Round& round = round_at(finished_++);
  const Lane& lane = lane_of(round);
  replay(round, {kFinish, round.shape.seqs, round.shape.rows, postpones_ ? 1 : 0}, [&] { verify(round); });
  if (postpones_) drafter_->postpone(observation(round));
  const int scored = round.has_scores ? round.shape.logit_rows : 0;
  if (scored > 0) {
    backend_.enqueue(LogprobsOp{memory_.sequences, round.batch, memory_.outcomes,
                                lane.activations.logits.first(scored), memory_.scores});
  }
  RoundResult& result = round.result;
  result.time.seconds = round.since_start.seconds();
  result.outcomes = download(round.outcomes, memory_.outcomes, round.seqs);
  result.trees = download(round.trees, lane.trees, round.reports_trees ? round.seqs : 0);
  result.scores = download(round.scores, memory_.scores, scored);
  if (round.is_timed()) round.timer->stop();
  round.arrived->record();
}

void ModelRunner::replay_draft(const StepPlan& plan, Round& round) {
  round.shape = {bucket(round.seqs), bucket(plan.max_rows), bucket(plan.max_rows)};
  round.result.time = {.rows = round.shape.rows};
  TreeBounds bounds = plan.trees;
  bounds.neural_seqs = bucket(bounds.neural_seqs);
  apply(plan, round);
  const auto enqueue_step = [&] {
    draft(round, bounds);
    size_runs(round, bounds);
  };
  if (bounds.has_drafts && drafter_->runs_on_host()) return enqueue_step();
  replay(
      round,
      {kDraft, round.shape.seqs, bounds.has_drafts ? 1 : 0, bounds.neural_seqs, bounds.depth, bounds.width},
      enqueue_step);
}

void ModelRunner::run_draft(const StepPlan& plan, const PruneTrees& prune, Round& round) {
  round.shape = {round.seqs, plan.max_rows, plan.max_logit_rows};
  round.result.time = {};
  apply(plan, round);
  const DraftWork work = draft(round, plan.trees);
  if (backend_.traits().runs_ahead()) return size_runs(round, plan.trees);

  const double draft_seconds = work.seqs > 0 ? round.since_start.seconds() : 0;
  const std::span trees(lane_of(round).trees.data, plan.seqs.size());
  if (plan.has_masks && prune) prune(trees);
  if (plan.trees.is_trimmed) upload_control(plan, rows_for(plan, trees));
  size_runs(round, plan.trees);
  round.shape = {round.seqs, memory_.totals[0].rows, memory_.totals[0].logits};
  round.result.time = {round.shape.rows, work, draft_seconds};
}

RoundResult ModelRunner::collect() {
  const Round& round = round_at(collected_);
  round.arrived->wait();
  RoundResult result = round.result;
  if (backend_.traits().runs_ahead()) {
    result.time.seconds =
        (model_.stages() > 1 ? round.since_start : std::exchange(since_arrival_, {})).seconds();
    result.time.is_typical &= collected_ >= first_typical_;
  }
  if (round.is_timed()) {
    result.time.seconds = round.timer->seconds();
    // The first round loads the kernels.
    result.time.is_typical = collected_ > 0 && round.result.time.is_typical;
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
  if (states.cols == 0) return;  // this pipeline stage has no recurrent layer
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
  const Caches& caches = memory_.caches;
  grant(in_usual_blocks(plan.grants, caches.shard.count), memory_.sequences.blocks);
  if (caches.shard_blocks.width > 0) grant(plan.grants, caches.shard_blocks);
  if (caches.window_blocks.width > 0)
    grant(in_usual_blocks(plan.window_grants, caches.shard.count), caches.window_blocks);
}

void ModelRunner::apply(const StepPlan& plan, const Round& round) {
  update_caches(plan);
  std::vector<SequencePlan> padded = plan.seqs;
  padded.resize(round.shape.seqs);
  upload(backend_, memory_.seqs, padded);
  if (plan.trees.is_trimmed) upload_control(plan, plan.draft_rows);
  if (plan.lag > 0) drafter_->catch_up(proposal_for(round, plan.trees.neural_seqs, plan.trees), plan.lag);
}

void ModelRunner::upload_control(const StepPlan& plan, int draft_rows) {
  DraftControl control = plan.control;
  control.draft_rows = draft_rows;
  backend_.upload(memory_.control.data, &control, sizeof control);
}

Proposal ModelRunner::proposal_for(const Round& round, int seqs, TreeBounds bounds) const {
  return {memory_.sequences, memory_.seqs.first(seqs), lane_of(round).trees, memory_.control, bounds,
          memory_.caches};
}

DraftWork ModelRunner::draft(const Round& round, TreeBounds bounds) {
  backend_.enqueue(
      InitTreesOp{memory_.sequences, memory_.seqs.first(round.shape.seqs), lane_of(round).trees});
  return bounds.has_drafts ? drafter_->propose(proposal_for(round, round.shape.seqs, bounds)) : DraftWork{};
}

void ModelRunner::size_runs(const Round& round, TreeBounds bounds) {
  const Lane& lane = lane_of(round);
  const DeviceSpan<SequencePlan> planned = memory_.seqs.first(round.shape.seqs);
  const DeviceSpan<SequenceRows> runs = lane.batch.runs.first(round.shape.seqs);
  if (bounds.has_drafts && bounds.is_trimmed)
    backend_.enqueue(TrimTreesOp{planned, lane.trees, memory_.control});
  if (bounds.has_drafts && model_.stages() > 1)
    model_.pipeline()->ring().broadcast(lane.trees.data, sizeof(DraftTree) * round.seqs);
  backend_.enqueue(CountRowsOp{memory_.sequences, planned, lane.trees, runs});
  backend_.enqueue(PlaceRowsOp{runs, memory_.totals});
}

void ModelRunner::build_batch(const Round& round) {
  backend_.enqueue(BuildBatchOp{memory_.sequences, lane_of(round).trees, memory_.totals, round.batch});
}

void ModelRunner::forward(const Round& round) {
  const Lane& lane = lane_of(round);
  const std::optional<Exchange> forced = model_.ranks() != nullptr ? model_.ranks()->forced : std::nullopt;
  const GraphKey key{kForward,
                     round.shape.seqs,
                     round.shape.rows,
                     forced ? static_cast<int>(*forced) : -1,
                     round.batch.is_small ? 1 : 0,
                     round.lane};
  replay(round, key, [&] {
    if (model_.stages() == 1) build_batch(round);
    model_.run_layers(round.batch, memory_.caches, lane.activations, lane.aux, round.images);
  });
}

void ModelRunner::verify(const Round& round) {
  const Lane& lane = lane_of(round);
  const int logit_rows = round.shape.logit_rows;
  if (logit_rows > 0 && model_.is_last_stage()) {
    backend_.enqueue(SampleOp{memory_.sequences, round.batch, lane.trees,
                              lane.activations.logits.first(logit_rows), memory_.samples,
                              memory_.sample_scratch, memory_.masks});
  }
  if (logit_rows > 0 && model_.stages() > 1)
    model_.pipeline()->ring().broadcast(memory_.samples.data, sizeof(SampledToken) * logit_rows);
  backend_.enqueue(
      AcceptTokensOp{memory_.sequences, round.batch.runs, lane.trees, memory_.samples, memory_.outcomes});
  if (drafter_ == nullptr) return;
  model_.commit(memory_.caches, round.batch, lane.activations, memory_.outcomes);
  if (!postpones_) drafter_->observe(observation(round));
}

Observation ModelRunner::observation(const Round& round) const {
  return {memory_.sequences, round.batch, lane_of(round).trees, memory_.outcomes};
}

}  // namespace forerun
