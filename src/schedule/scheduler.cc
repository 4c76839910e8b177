#include "schedule/scheduler.h"

#include <algorithm>
#include <utility>

namespace forerun {

Scheduler::Scheduler(const Limits& limits, Controller* controller, CacheKinds kinds, DiskProbe is_on_disk)
    : limits_(limits), kinds_(kinds), controller_(controller), blocks_(limits, kinds, std::move(is_on_disk)) {
  // With this many blocks, the oldest request can always finish.
  FORERUN_CHECK(limits.blocks >= ceil_div(limits.max_length, limits.block_tokens()));
  if (limits.chunk_hints) chunks_.emplace(*limits.chunk_hints, limits.usual_chunk, limits.prefill_chunk);
  running_.reserve(limits.max_batch);  // Admission points into it
  for (int slot = limits.max_batch - 1; slot >= 0; --slot) free_slots_.push_back(slot);
}

void Scheduler::add(RequestId id, TokenizedRequest request) {
  FORERUN_CHECK(!request.tokens.empty() && std::ssize(request.tokens) < request.max_length &&
                request.max_length <= limits_.max_length);
  waiting_.push_back({id, std::move(request)});
}

void Scheduler::cancel(RequestId id) {
  if (const auto running = std::ranges::find(running_, id, &Entry::id); running != running_.end()) {
    running->is_cancelled = true;
    if (running->rounds_in_stages == 0) retire(running, running->prefill_left == 0 && running->has_settled());
  } else {
    std::erase_if(waiting_, [id](const Entry& entry) { return entry.id == id; });
  }
}

void Scheduler::set_max_nodes(RequestId id, int nodes) {
  std::ranges::find(running_, id, &Entry::id)->request.max_nodes = nodes;
}

StepPlan Scheduler::plan() {
  StepPlan plan;
  if (max_nodes_ > 0 && must_settle()) return plan;
  const bool all_fit = max_nodes_ == 0 || reserve_or_preempt(plan);
  if (max_nodes_ > 0) plan_decode(plan);
  plan_prefill(plan, all_fit);
  if (!plan.has_work()) return plan;
  plan.transfers = blocks_.take_transfers(plan.max_rows, static_cast<int>(plan.admissions.size()));
  plan.saves = std::exchange(saves_, {});
  return plan;
}

StepPlan Scheduler::plan_transfers() {
  return {.transfers = blocks_.take_transfers(limits_.max_length, 2), .saves = std::exchange(saves_, {})};
}

std::ptrdiff_t Scheduler::running_index_of(std::int64_t admission_id) const {
  const auto entry = std::ranges::lower_bound(running_, admission_id, {}, &Entry::admission_id);
  return entry != running_.end() && entry->admission_id == admission_id ? entry - running_.begin() : -1;
}

std::optional<RequestId> Scheduler::request_of(const StepPlan& plan, int index) const {
  const std::ptrdiff_t place = running_index_of(plan.admission_ids[index]);
  return place < 0 || running_[place].is_cancelled ? std::nullopt : std::optional(running_[place].id);
}

std::optional<RequestId> Scheduler::consume(const StepPlan& plan, int index, const Outcome& outcome) {
  const std::ptrdiff_t place = running_index_of(plan.admission_ids[index]);
  if (place < 0) return std::nullopt;
  const auto entry = running_.begin() + place;
  if (limits_.stages > 1) --entry->rounds_in_stages;
  if (entry->is_cancelled) {
    if (entry->rounds_in_stages == 0) retire(entry, false);
    return std::nullopt;
  }
  const RequestId id = entry->id;
  for (int i = 0; i < outcome.count; ++i) entry->request.tokens.push_back(outcome.samples[i].token);
  const SequencePlan& seq = plan.seqs[index];
  entry->cached += seq.prefill_rows > 0 ? seq.prefill_rows : outcome.count;
  blocks_.publish(entry->chain, entry->request.tokens, entry->cached);
  if (outcome.count > 0) {
    if (seq.prefill_rows == 0)
      entry->lag += std::max(outcome.count - (seq.neural ? limits_.drafts.drafter.reads : 0), 0);
    entry->least_in_flight -= 1;
    entry->most_in_flight -= seq.max_nodes;
  }
  if (outcome.finish != Finish::kNone) retire(entry, true);
  return id;
}

void Scheduler::learn(const StepPlan& plan, const RoundTime& time) {
  if (!chunks_ || !plan.has_prefill || !time.is_typical) return;
  ForwardWork work = plan.work;
  work.rows = std::max<double>(work.rows, time.rows);
  chunks_->learn(work, time.seconds);
}

bool Scheduler::reserve(Entry& entry, int cells, StepPlan& plan) {
  const int wanted = ceil_div(cells, limits_.block_tokens());
  if (wanted - entry.chain.size() > blocks_.free()) return false;
  for (int index = entry.chain.size(); index < wanted; ++index) {
    blocks_.extend(entry.chain);
    plan.grants.push_back({entry.slot, index, entry.chain.blocks.back()});
  }
  return true;
}

// Removes a running request, and returns it. With `saves_state`, its recurrent state is cached, so no round
// in flight may change that.
TokenizedRequest Scheduler::retire(std::vector<Entry>::iterator entry, bool saves_state) {
  const int snapshot =
      saves_state ? blocks_.publish_end(entry->chain, entry->request.tokens, entry->cached) : -1;
  if (snapshot >= 0) saves_.push_back({entry->slot, snapshot});
  blocks_.retire(entry->chain);
  free_slots_.push_back(entry->slot);
  TokenizedRequest request = std::move(entry->request);
  running_.erase(entry);
  return request;
}

// Whether the next plan would preempt, and must first wait for the rounds in flight. They move a recurrent
// state past the tokens that the host knows, and it cannot be rewound.
bool Scheduler::must_settle() const {
  if (!saves_preempted_states()) return false;
  int missing = 0;
  for (const Entry& entry : running_) {
    if (entry.decodes())
      missing +=
          std::max(ceil_div(entry.last_root_index() + 1, limits_.block_tokens()) - entry.chain.size(), 0);
  }
  return missing > blocks_.free() && !std::ranges::all_of(running_, &Entry::has_settled);
}

// Reserves a KV cell for each decoding request's root, before any drafts. If blocks run out, preempts the
// youngest requests: they return to the queue, and later recompute what no tier of the prefix cache has kept.
// Returns whether none was preempted.
bool Scheduler::reserve_or_preempt(StepPlan& plan) {
  const int preempted_before = preemptions_;
  for (std::size_t i = 0; i < running_.size(); ++i) {
    while (i < running_.size() && running_[i].decodes() &&
           !reserve(running_[i], running_[i].last_root_index() + 1, plan)) {
      if (running_.back().rounds_in_stages > 0) return false;  // a later plan preempts it
      const RequestId id = running_.back().id;
      waiting_.push_front({id, retire(running_.end() - 1, saves_preempted_states())});
      ++preemptions_;
    }
  }
  return preemptions_ == preempted_before;
}

int Scheduler::static_nodes(const Entry& entry, int seqs) const {
  return std::clamp(limits_.drafts.max_rows / seqs, 1,
                    std::min({entry.request.tree.size, entry.request.max_nodes, max_nodes_}));
}

Load Scheduler::load_of(const std::vector<Entry*>& decoding) const {
  Load load{.seqs = static_cast<int>(decoding.size()), .is_closed = waiting_.empty()};
  int prefill_rows = waiting_.empty() || free_slots_.empty() || is_next_held_ ? 0 : waiting_.front().length();
  for (const Entry& entry : running_) {
    load.prompts += entry.prefill_left > 0 ? 1 : 0;
    prefill_rows = std::min(prefill_rows + entry.prefill_left, last_chunk_);
  }
  load.other_rows = prefill_rows;
  for (const Entry* entry : decoding) {
    if (entry->is_static()) load.other_rows += static_nodes(*entry, load.seqs) - 1;
    if (!entry->is_static() && entry->request.max_nodes > 1) {
      ++load.drafting;
      load.trust += (trust_of(*entry) - load.trust) / load.drafting;
      if (limits_.drafts.drafter.reads > 0) load.lag += (entry->lag - load.lag) / load.drafting;
      load.left += (entry->request.max_length - entry->length() - load.left) / load.drafting;
    }
    load.context += static_cast<double>(entry->length()) / load.seqs;
  }
  return load;
}

Sizing Scheduler::fixed_sizing(int seqs) const {
  const DraftProfile& drafter = limits_.drafts.drafter;
  const int nodes =
      std::clamp(limits_.drafts.max_rows / seqs, 1, std::min(max_nodes_, limits_.drafts.usual_nodes));
  return {.nodes = nodes,
          .draft_rows = (nodes - 1) * seqs,
          .neural_seqs = seqs,
          .depth = std::min(drafter.usual_depth, nodes - 1),
          .width = std::clamp(nodes / 4, 1, kDynamicWidth),
          .expand_chance = drafter.usual_expand_chance};
}

// The sequences that the neural drafter works on come first, so that it runs no rows for the others.
void Scheduler::plan_decode(StepPlan& plan) {
  std::vector<Entry*> decoding;
  for (Entry& entry : running_) {
    if (entry.decodes() && entry.chain.size() * limits_.block_tokens() > entry.last_root_index())
      decoding.push_back(&entry);
  }
  // The rounds in a pipeline get equal shares of the requests.
  const auto started = static_cast<int>(std::ranges::count(running_, 0, &Entry::prefill_left));
  decoding.resize(std::min<std::size_t>(decoding.size(), ceil_div(started, limits_.stages)));
  if (decoding.empty()) return;
  const int seqs = (plan.load = load_of(decoding)).seqs;
  const Sizing sizing = controller_ != nullptr ? controller_->plan(plan.load) : fixed_sizing(seqs);
  if (sizing.depth > 0 && sizing.neural_seqs < plan.load.drafting) {
    next_probed_ = (next_probed_ + sizing.neural_seqs) % decoding.size();
    std::ranges::rotate(decoding, decoding.begin() + static_cast<std::ptrdiff_t>(next_probed_));
  }

  plan.is_probe = sizing.is_probe;
  plan.trees = {.is_trimmed = controller_ != nullptr, .expand_chance = sizing.expand_chance};
  const auto widen = [&](int depth, int width) {
    plan.trees.depth = std::max(plan.trees.depth, depth);
    plan.trees.width = std::max(plan.trees.width, width);
  };
  const auto dynamic_nodes = [&](const Entry& entry) {
    return std::min({sizing.nodes, entry.request.max_nodes, max_nodes_});
  };
  std::vector<Entry*> others;
  int neural_left = sizing.depth > 0 ? sizing.neural_seqs : 0;
  int static_rows = 0;
  for (Entry* entry : decoding) {
    if (entry->is_static()) {
      const int nodes = static_nodes(*entry, seqs);
      add_tree(*entry, nodes, nodes > 1, plan);
      widen(std::min(entry->request.tree.depth, nodes - 1), entry->request.tree.width);
      static_rows += plan.seqs.back().max_nodes - 1;
    } else if (neural_left > 0 && dynamic_nodes(*entry) > 1 && trust_of(*entry) >= sizing.least_trust) {
      --neural_left;
      add_tree(*entry, dynamic_nodes(*entry), true, plan);
      widen(sizing.depth, sizing.width);
    } else {
      others.push_back(entry);
    }
  }
  for (Entry* entry : others) add_tree(*entry, dynamic_nodes(*entry), false, plan);

  const int fixed_rows = seqs + static_rows;
  plan.draft_rows =
      std::min({sizing.draft_rows, plan.max_rows - fixed_rows, limits_.max_tree_rows() - fixed_rows});
  plan.max_rows = plan.max_logit_rows = fixed_rows + plan.draft_rows;
  // A back end that does not run ahead trims the trees later, and learn() then counts their rows.
  const double rows = limits_.drafts.hints && !limits_.drafts.hints->runs_ahead ? fixed_rows : plan.max_rows;
  plan.work = {rows, seqs * plan.load.context, rows * plan.load.context};
  if (controller_ != nullptr) controller_->fill_control(plan);
}

// If blocks are short, the tree shrinks to the cells that its request already has.
void Scheduler::add_tree(Entry& entry, int wanted, bool neural, StepPlan& plan) {
  const int root = entry.last_root_index();
  const int scratch = neural ? limits_.drafts.drafter.scratch_cells : 0;
  reserve(entry, root + std::max(wanted, scratch), plan);
  const int cells = entry.chain.size() * limits_.block_tokens() - root;
  const SequencePlan seq{.slot = entry.slot,
                         .max_nodes = std::min(wanted, cells),
                         .neural = neural && cells >= std::max(scratch, 2),
                         .is_static = entry.is_static(),
                         .trust = trust_of(entry)};
  add_sequence(entry, seq, plan);
  plan.max_rows += seq.max_nodes;
  plan.has_short_contexts &= root < kShortContext;
  plan.trees.has_drafts |= seq.max_nodes > 1;
  if (seq.neural) plan.trees.neural_seqs = static_cast<int>(plan.seqs.size());
  if (seq.neural && limits_.drafts.drafter.reads > 0) plan.lag += std::exchange(entry.lag, 0);
  entry.least_in_flight += 1;
  entry.most_in_flight += seq.max_nodes;
}

void Scheduler::add_sequence(Entry& entry, SequencePlan seq, StepPlan& plan) {
  BlockChain& chain = entry.chain;
  const int blocks = seq.prefill_rows > 0
                         ? ceil_div(entry.planned() + seq.prefill_rows, limits_.block_tokens())
                         : chain.size();
  while (blocks_.extend_windows(chain, blocks))
    plan.window_grants.push_back({entry.slot, chain.windows_end() - 1, chain.windows.back()});
  if (limits_.stages > 1) {
    ++entry.rounds_in_stages;
    if (seq.prefill_rows > 0) seq.rows_ahead = entry.planned() - entry.cached;
  }
  plan.seqs.push_back(seq);
  plan.admission_ids.push_back(entry.admission_id);
  plan.has_masks |= entry.request.sampling.is_masked;
  plan.has_scores |= seq.scores || entry.request.sampling.alternatives > 0;
}

}  // namespace forerun
