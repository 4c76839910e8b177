#include "schedule/scheduler.h"

#include <algorithm>
#include <utility>

namespace forerun {

Scheduler::Scheduler(const Limits& limits)
    : limits_(limits), slots_(limits.max_batch), blocks_(limits.blocks) {
  FORERUN_CHECK(limits.blocks >= ceil_div(limits.max_length, kBlockTokens));  // so the oldest job always ends
  running_.reserve(limits.max_batch);                                         // admissions point into it
}

JobId Scheduler::add(Job job) {
  FORERUN_CHECK(!job.tokens.empty() && std::ssize(job.tokens) < job.max_length &&
                job.max_length <= limits_.max_length);
  waiting_.push_back({next_id_, std::move(job)});
  return next_id_++;
}

void Scheduler::cancel(JobId id) {
  if (const auto running = std::ranges::find(running_, id, &Entry::id); running != running_.end()) {
    release(*running);
    running_.erase(running);
  } else {
    std::erase_if(waiting_, [id](const Entry& entry) { return entry.id == id; });
  }
}

StepPlan Scheduler::plan() {
  StepPlan plan;
  const bool all_fit = make_room_for_roots(plan);
  if (max_nodes_ > 0) plan_trees(plan);
  plan_prompts(plan, all_fit);
  return plan;
}

std::optional<JobId> Scheduler::consume(const StepPlan& plan, int index, const Outcome& outcome) {
  const auto entry = std::ranges::lower_bound(running_, plan.tickets[index], {}, &Entry::ticket);
  if (entry == running_.end() || entry->ticket != plan.tickets[index]) return std::nullopt;
  const JobId id = entry->id;
  for (int i = 0; i < outcome.count; ++i) entry->job.tokens.push_back(outcome.picks[i].token);
  if (outcome.count > 0) {
    entry->least_in_flight -= 1;
    entry->most_in_flight -= plan.turns[index].max_nodes;
  }
  if (outcome.finish != Finish::kNone) {
    release(*entry);
    running_.erase(entry);
  }
  return id;
}

bool Scheduler::reserve(Entry& entry, int cells, StepPlan& plan) {
  const int wanted = ceil_div(cells, kBlockTokens);
  if (wanted - std::ssize(entry.blocks) > blocks_.free()) return false;
  for (auto index = static_cast<int>(entry.blocks.size()); index < wanted; ++index) {
    entry.blocks.push_back(blocks_.take());
    plan.grants.push_back({entry.slot, index, entry.blocks.back()});
  }
  return true;
}

void Scheduler::release(Entry& entry) {
  for (auto block = entry.blocks.rbegin(); block != entry.blocks.rend(); ++block) blocks_.give_back(*block);
  slots_.give_back(entry.slot);
}

// Every decoding job gets its one row before any gets drafts. If blocks run out, the youngest jobs go back to
// the queue, to be computed again from their tokens.
bool Scheduler::make_room_for_roots(StepPlan& plan) {
  const int preempted_before = preemptions_;
  for (std::size_t i = 0; i < running_.size(); ++i) {
    while (i < running_.size() && running_[i].decodes() &&
           !reserve(running_[i], running_[i].last_root_index() + 1, plan)) {
      release(running_.back());
      waiting_.push_front({running_.back().id, std::move(running_.back().job)});
      running_.pop_back();
      ++preemptions_;
    }
  }
  return preemptions_ == preempted_before;
}

void Scheduler::plan_trees(StepPlan& plan) {
  const auto decoding = static_cast<int>(std::ranges::count_if(running_, &Entry::decodes));
  // Once the roots alone fill the cheap rows, a draft costs as much as the token that it may save.
  const float load = std::min(
      static_cast<float>(decoding) / static_cast<float>(std::max(limits_.drafts.cheap_rows, 1)), 1.0F);
  for (Entry& entry : running_) {
    if (!entry.decodes()) continue;
    const int root = entry.last_root_index();
    const TreeShape& shape = entry.job.tree;
    const int wanted = shape.size > 0 ? std::min(shape.size, limits_.drafts.max_nodes) : max_nodes_;
    const int share = std::clamp(limits_.drafts.max_rows / decoding, 1, wanted);
    const int nodes = reserve(entry, root + share, plan)
                          ? share
                          : static_cast<int>(entry.blocks.size()) * kBlockTokens - root;
    plan.turns.push_back({.slot = entry.slot,
                          .cheap_nodes = std::clamp(limits_.drafts.cheap_rows / decoding, 1, nodes),
                          .max_nodes = nodes,
                          .cheap_chance = limits_.drafts.cheap_chance,
                          .costly_chance = 0.25F + 0.6F * load});
    plan.tickets.push_back(entry.ticket);
    plan.max_rows += nodes;
    plan.max_logit_rows += nodes;
    if (shape.size == 0) plan.trees.dynamic_nodes = std::max(plan.trees.dynamic_nodes, share);
    plan.trees.static_depth = std::max(plan.trees.static_depth, std::min(shape.depth, share - 1));
    plan.trees.static_width = std::max(plan.trees.static_width, shape.width);
    entry.least_in_flight += 1;
    entry.most_in_flight += nodes;
  }
}

void Scheduler::plan_prompts(StepPlan& plan, bool may_admit) {
  int room = limits_.prompt_chunk;
  for (std::size_t i = 0; room > 0 && (i < running_.size() || (may_admit && admit_next(plan))); ++i) {
    Entry& entry = running_[i];
    const int rows = std::min(entry.prompt_left, room);
    if (rows == 0) continue;
    plan.turns.push_back({.slot = entry.slot, .prompt_rows = rows});
    plan.tickets.push_back(entry.ticket);
    plan.max_rows += rows;
    plan.has_prompts = true;
    room -= rows;
    entry.prompt_left -= rows;
    if (entry.prompt_left > 0) continue;
    plan.max_logit_rows += 1;
    entry.least_in_flight = entry.most_in_flight = 1;
  }
}

bool Scheduler::admit_next(StepPlan& plan) {
  if (waiting_.empty() || slots_.free() == 0) return false;
  // A spare block for each running job keeps the newcomer from being preempted at once.
  if (ceil_div(waiting_.front().length() + 1, kBlockTokens) + std::ssize(running_) > blocks_.free())
    return false;
  Entry& entry = running_.emplace_back(std::move(waiting_.front()));
  waiting_.pop_front();
  entry.ticket = next_ticket_++;
  entry.slot = slots_.take();
  entry.prompt_left = entry.length();
  reserve(entry, entry.length(), plan);
  plan.admissions.push_back({entry.id, entry.slot, &entry.job});
  return true;
}

}  // namespace forerun
