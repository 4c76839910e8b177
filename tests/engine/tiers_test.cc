// The prefix cache's tiers, against a simulated device whose spills and files finish as late as they may.
#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>

#include "schedule/scheduler.h"

namespace forerun {
namespace {

constexpr int kWindow = 40;

// What an entry holds: the salt and the tokens that it was computed from.
using Contents = std::pair<std::string, std::vector<Token>>;

class TieredDevice {
 public:
  TieredDevice(CacheKinds kinds, TierLimits tiers, bool has_disk, int seed)
      : kinds_(kinds),
        has_disk_(has_disk),
        limits_{.max_batch = 3,
                .max_length = 200,
                .prefill_chunk = 50,
                .blocks = 24,
                .idle_blocks = 24,
                .snapshots = kinds.is_recurrent ? 5 : 0,
                .tiers = tiers},
        scheduler_(limits_, nullptr, kinds, has_disk ? probe() : nullptr),
        random_(seed) {}

  // Continues one of a few conversations, or an earlier point of it.
  void add_turn() {
    Contents& text = conversations_[random_() % conversations_.size()];
    text.first = random_() % 10 == 0 ? "other" : "";
    if (random_() % 4 == 0 || text.second.size() > 140)
      text.second.resize(random_() % (text.second.size() / 2 + 1));
    for (int i = 1 + static_cast<int>(random_() % 20); i > 0; --i)
      text.second.push_back(static_cast<Token>(random_() % 99));
    const auto length = static_cast<int>(text.second.size());
    const int answer = 1 + static_cast<int>(random_() % 20);
    scheduler_.add(next_id_++, {.tokens = text.second,
                                .prompt_length = length,
                                .max_length = length + answer,
                                .cache_salt = text.first});
    text.second.resize(length + answer, 0);
  }

  void step() {
    finish_disk_jobs(random_() % 8);
    StepPlan plan = scheduler_.plan();
    if (plan.seqs.empty()) plan = scheduler_.plan_transfers();
    transfer(plan);
    for (const BlockGrant& grant : plan.grants) tables_[kBlockEntry][{grant.slot, grant.index}] = grant.block;
    for (const BlockGrant& grant : plan.window_grants)
      tables_[kWindowEntry][{grant.slot, grant.index}] = grant.block;
    for (const Admission& admission : plan.admissions) admit(admission);
    std::vector<Outcome> outcomes;
    outcomes.reserve(plan.seqs.size());
    for (const SequencePlan& seq : plan.seqs) outcomes.push_back(run(seq));
    for (int i = 0; i < std::ssize(outcomes); ++i) scheduler_.consume(plan, i, outcomes[i]);
  }

  int unfinished() const { return scheduler_.unfinished(); }

  ByKind<int> restored{};
  int loaded = 0;

 private:
  struct Running {
    Contents text;
    int cached = 0;
    int max_length = 0;
    std::array<SnapshotPoint, kMaxSnapshotPoints> points;

    Contents up_to(int end) const { return {text.first, {text.second.begin(), text.second.begin() + end}}; }
  };

  DiskProbe probe() {
    return [this](EntryKind kind, const Prefix& prefix) { return files_.contains({kind, prefix}); };
  }

  void finish_spills(std::int64_t ticket) {
    for (; !spills_.empty() && spills_.front().first <= ticket; spills_.pop_front()) {
      const auto [kind, entry, slot] = spills_.front().second;
      slots_[kind][slot] = entries_[kind][entry];
    }
  }

  // One load in ten finds a damaged file, and leaves rubbish in its slot.
  void finish_disk_jobs(std::size_t count) {
    for (; count > 0 && !jobs_.empty(); --count, jobs_.pop_front()) {
      auto& [ticket, job] = jobs_.front();
      finish_spills(ticket);
      const std::pair name{job.kind, job.prefix};
      if (job.action == DiskJob::kWrite) files_[name] = slots_[job.kind][job.slot];
      if (job.action == DiskJob::kLoad && random_() % 10 == 0) files_.erase(name);
      job.has_succeeded = files_.contains(name);
      if (job.action == DiskJob::kLoad)
        slots_[job.kind][job.slot] = job.has_succeeded ? files_[name] : Contents{"rubbish", {}};
      loaded += job.action == DiskJob::kLoad ? 1 : 0;
      scheduler_.finish(job);
    }
  }

  void transfer(const StepPlan& plan) {
    const Transfers& moves = plan.transfers;
    for (const EntryMove& move : moves.evicted) spills_.emplace_back(moves.ticket - 1, move);
    for (const EntryMove& move : moves.cooled) spills_.emplace_back(moves.ticket, move);
    for (const DiskJob& job : moves.disk) jobs_.emplace_back(moves.ticket, job);
    EXPECT_TRUE(has_disk_ || jobs_.empty());
    finish_spills(random_() % 8 == 0 ? moves.ticket : moves.awaited);
    for (const auto [slot, snapshot] : plan.saves)
      entries_[kSnapshotEntry][snapshot] = running_[slot].up_to(running_[slot].cached);
    for (const auto [kind, entry, slot] : moves.restored) {
      entries_[kind][entry] = slots_[kind][slot];
      ++restored[kind];
    }
  }

  void admit(const Admission& admission) {
    const TokenizedRequest& request = *admission.request;
    const Running& own = running_[admission.slot] = {{request.cache_salt, request.tokens},
                                                     admission.cached,
                                                     request.max_length,
                                                     admission.snapshot_points};
    if (kinds_.is_recurrent && own.cached > 0) {
      EXPECT_EQ(entries_[kSnapshotEntry][admission.snapshot], own.up_to(own.cached));
    }
  }

  // Checks all the KV that the first row reads, and then writes the rows'.
  Outcome run(const SequencePlan& seq) {
    Running& own = running_[seq.slot];
    const int end = own.cached + std::max(seq.prefill_rows, 1);
    for (const EntryKind kind : {kBlockEntry, kWindowEntry}) {
      if (kind == kWindowEntry && kinds_.window == 0) continue;
      const int first = kind == kWindowEntry ? std::max(own.cached + 1 - kWindow, 0) : 0;
      for (int index = first / kBlockTokens; index * kBlockTokens < end; ++index) {
        Contents& stored = entries_[kind][tables_[kind].at({seq.slot, index})];
        if (const int known = std::min(own.cached, (index + 1) * kBlockTokens);
            known > index * kBlockTokens) {
          Contents start = stored;
          start.second.resize(known, -1);
          EXPECT_EQ(start, own.up_to(known));
        }
        stored = own.up_to(std::min(end, (index + 1) * kBlockTokens));
      }
    }
    for (const auto [length, snapshot] : own.points) {
      if (length > own.cached && length <= end) entries_[kSnapshotEntry][snapshot] = own.up_to(length);
    }
    own.cached = end;
    if (end < std::ssize(own.text.second)) return {};
    own.text.second.push_back(0);
    return {.count = 1, .finish = end + 1 == own.max_length ? Finish::kLength : Finish::kNone};
  }

  CacheKinds kinds_;
  bool has_disk_;
  Limits limits_;
  Scheduler scheduler_;
  std::mt19937 random_;
  std::array<Contents, 6> conversations_;
  RequestId next_id_ = 0;
  std::map<int, Running> running_;
  ByKind<std::map<std::pair<int, int>, int>> tables_;
  ByKind<std::map<int, Contents>> entries_;
  ByKind<std::map<int, Contents>> slots_;
  std::map<std::pair<EntryKind, Prefix>, Contents> files_;
  std::deque<std::pair<std::int64_t, EntryMove>> spills_;
  std::deque<std::pair<std::int64_t, DiskJob>> jobs_;
};

TEST(Tiers, ARequestReadsOnlyTheKvOfItsOwnTokensAndSalt) {
  for (int seed = 0; seed < 24; ++seed) {
    const CacheKinds kinds{seed % 4 / 2 * kWindow, seed % 2 == 1};
    const bool has_disk = seed / 4 % 3 > 0;
    const int slots = seed < 12 ? 12 : 60;
    TieredDevice device(
        kinds, {{slots, kinds.window > 0 ? slots : 0, kinds.is_recurrent ? slots / 2 : 0}, seed / 4 % 3 == 2},
        has_disk, seed);
    for (int round = 0; round < 3000 && !HasFailure(); ++round) {
      if (round < 2000 && device.unfinished() < round / 100 % 5) device.add_turn();
      device.step();
    }
    EXPECT_EQ(device.unfinished(), 0) << seed;
    EXPECT_GT(device.restored[kBlockEntry], 0) << seed;
    EXPECT_EQ(device.restored[kWindowEntry] > 0, kinds.window > 0) << seed;
    EXPECT_EQ(device.restored[kSnapshotEntry] > 0, kinds.is_recurrent) << seed;
    EXPECT_EQ(device.loaded > 0, has_disk) << seed;
  }
}

}  // namespace
}  // namespace forerun
