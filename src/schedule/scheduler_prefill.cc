// The scheduler's admission of requests, and its division of a round's prefill chunk among their prompts.
#include <algorithm>
#include <utility>

#include "schedule/chunk_room.h"

namespace forerun {
namespace {

constexpr std::ptrdiff_t kQueueReach = 256;  // only this many waiting requests may overtake

// A request may have only one chunk in a plan.
bool awaits_chunk(const auto& entry, const StepPlan& plan) {
  return entry.prefill_left > 0 && !entry.is_cancelled &&
         std::ranges::count(plan.admission_ids, entry.admission_id) == 0;
}

}  // namespace

const Scheduler::Entry* Scheduler::oldest_prompt() const {
  const auto oldest = std::ranges::find_if(running_, &Entry::prefill_left);
  return oldest != running_.end() ? &*oldest : nullptr;
}

void Scheduler::plan_prefill(StepPlan& plan, bool may_admit) {
  ChunkRoom room{plan.work, limits_.prefill_chunk, limits_.prefill_logit_rows()};
  plan_next_slice(plan.images);
  if (const Entry* oldest = oldest_prompt()) {
    fit_chunk(*oldest, room);
    if (oldest->prefill_left > room.rows) plan_short_prompts(oldest->prefill_left / 2, room, plan, may_admit);
  }
  for (std::size_t i = 0; room.is_open() && (i < running_.size() || (may_admit && admit_next(plan))); ++i) {
    // More prompts would only hold KV blocks while they wait for the tower.
    if (awaits_chunk(running_[i], plan) && !add_chunk(running_[i], room, plan) && !room.tiles.empty())
      may_admit = false;
  }
  last_chunk_ = room.rows;
}

// Gives up to half of the chunk to prompts with at most `longest` tokens to prefill, the shortest first. This
// happens only while an older prompt holds up the queue, so a request that waits for memory is never starved.
void Scheduler::plan_short_prompts(int longest, ChunkRoom& room, StepPlan& plan, bool may_admit) {
  const auto left_of = [&](const Entry& entry) {
    return awaits_chunk(entry, plan) ? std::min(entry.prefill_left, longest + 1) : longest + 1;
  };
  for (room.divisor = 2; room.is_open();) {
    Entry* shortest = &*std::ranges::min_element(running_, {}, left_of);
    if (may_admit && !waiting_.empty() && !free_slots_.empty()) {
      const auto waiting = std::ranges::min_element(
          waiting_.begin(), waiting_.begin() + std::min(std::ssize(waiting_), kQueueReach), {},
          [this](Entry& entry) { return uncached(entry); });
      may_admit = uncached(*waiting) >= left_of(*shortest) || admit(waiting, longest, plan);
      shortest = &*std::ranges::min_element(running_, {}, left_of);
    }
    ChunkRoom fitted = room;
    fit_chunk(*shortest, fitted);
    if (left_of(*shortest) > longest || !fitted.is_open() || !add_chunk(*shortest, room, plan)) break;
  }
  room.divisor = 1;
}

// The chunk is sized as if all its rows had the longest context among its prompts.
void Scheduler::fit_chunk(const Entry& entry, ChunkRoom& room) const {
  if (chunks_) room.rows = std::min(room.rows, chunks_->rows(room.decoding, entry.planned()));
}

// Returns whether the round had room for any of the prompt.
bool Scheduler::add_chunk(Entry& entry, ChunkRoom& room, StepPlan& plan) {
  fit_chunk(entry, room);
  int rows =
      std::min({entry.prefill_left, room.left(), entry.scores() ? room.logit_rows_left() : room.left()});
  if (rows > 0) rows = add_images(entry, rows, room, plan.images);
  if (rows <= 0) return false;
  add_sequence(entry, {.slot = entry.slot, .prefill_rows = rows, .scores = entry.scores()}, plan);
  plan.max_rows += rows;
  plan.work = plan.work.with_chunk(rows, entry.planned());
  plan.has_prefill = true;
  room.used += rows;
  entry.prefill_left -= rows;
  const int logit_rows = entry.scores() ? rows : entry.prefill_left == 0 ? 1 : 0;
  plan.max_logit_rows += logit_rows;
  room.used_logit_rows += logit_rows;
  if (entry.prefill_left == 0) entry.least_in_flight = entry.most_in_flight = 1;
  return true;
}

// The tokens that the prefix cache is asked for.
std::span<const Token> Scheduler::reusable_tokens(const Entry& entry) const {
  const int known = std::clamp(entry.length() + 1 - limits_.drafts.drafter.recomputes, 0, entry.length());
  return std::span(entry.request.tokens).first(entry.scores() ? 0 : known);
}

BlockChain Scheduler::match_prefix(const Entry& entry) {
  return blocks_.match_prefix(reusable_tokens(entry), entry.request.cache_salt, entry.request.images.tiles);
}

int Scheduler::uncached(Entry& entry) {
  if (!entry.uncached) {
    BlockChain chain = match_prefix(entry);
    entry.uncached = entry.length() - chain.matched_tokens();
    blocks_.release(chain);
  }
  return *entry.uncached;
}

// Whether a running request is about to cache so much more of the newcomer's prompt that waiting beats
// prefilling it twice. This is typical of the choices of one request.
bool Scheduler::awaits_shared_prefill(const Entry& newcomer, int cached) const {
  const int worth = cached + 2 * limits_.block_tokens();
  if (limits_.idle_blocks == 0 || newcomer.scores() || newcomer.length() <= worth) return false;
  return std::ranges::any_of(running_, [&](const Entry& entry) {
    if (entry.request.cache_salt != newcomer.request.cache_salt) return false;
    const auto will_give = [&](int length) {
      const auto start = newcomer.request.tokens.begin();
      return length >= worth && entry.cached < length &&
             std::min(entry.length(), newcomer.length()) > length &&
             std::equal(start, start + length + 1, entry.request.tokens.begin()) &&
             std::ranges::equal(tiles_between(newcomer.request.images.tiles, 0, length + 1),
                                tiles_between(entry.request.images.tiles, 0, length + 1));
    };
    return kinds_.is_recurrent
               ? std::ranges::any_of(entry.chain.snapshot_points, will_give, &SnapshotPoint::length)
               : will_give(worth);
  });
}

bool Scheduler::admit_next(StepPlan& plan) {
  const bool has_slot = !waiting_.empty() && !free_slots_.empty();
  is_next_held_ = has_slot && !admit(waiting_.begin(), limits_.max_length, plan);
  return has_slot && !is_next_held_;
}

bool Scheduler::admit(const std::deque<Entry>::iterator& waiting, int most_uncached, StepPlan& plan) {
  if (!waiting->loads)
    waiting->loads = blocks_.load_prefix(reusable_tokens(*waiting), waiting->request.cache_salt,
                                         waiting->request.images.tiles);
  if (!blocks_.has_loaded(*waiting->loads)) return false;
  BlockChain chain = match_prefix(*waiting);
  waiting->uncached = waiting->length() - chain.matched_tokens();  // its prefix may have been evicted
  // A spare block for each running request keeps the newcomer from being preempted at once.
  if (waiting->uncached > most_uncached ||
      ceil_div(waiting->length() + 1, limits_.block_tokens()) - chain.on_device() + std::ssize(running_) >
          blocks_.free() ||
      awaits_shared_prefill(*waiting, chain.matched_tokens())) {
    blocks_.release(chain);
    return false;
  }
  blocks_.restore(chain);
  Entry& entry = running_.emplace_back(std::move(*waiting));
  waiting_.erase(waiting);
  entry.admission_id = next_admission_id_++;
  entry.slot = free_slots_.back();
  free_slots_.pop_back();
  for (int index = 0; index < chain.size(); ++index)
    plan.grants.push_back({entry.slot, index, chain.blocks[index]});
  for (int index = chain.expired; index < chain.windows_end(); ++index)
    plan.window_grants.push_back({entry.slot, index, chain.windows[index - chain.expired]});
  entry.cached = chain.matched_tokens();
  Admission admission{entry.id, entry.slot, &entry.request, entry.cached,
                      blocks_.start_prefill(chain, entry.length(), entry.request.history)};
  std::ranges::copy(chain.snapshot_points, admission.snapshot_points.begin());
  entry.chain = std::move(chain);
  entry.lag = entry.length();
  entry.prefill_left = entry.length() - entry.cached;
  if (controller_ != nullptr) controller_->admit(entry.slot);
  reserve(entry, entry.length(), plan);
  plan.admissions.push_back(admission);
  return true;
}

}  // namespace forerun
