#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "backend/downloader.h"
#include "comm/layout.h"
#include "comm/process_group.h"

namespace forerun {

// One forward pass, as the replicas agree on it for the MoE exchange.
struct Pass {
  enum class Kind { kDraft, kTarget };

  Kind kind = Kind::kTarget;
  int rows = 0;        // this and slice_rows are maxima over the replicas
  int slice_rows = 0;  // the rows that one rank sends to the experts
  bool is_prefill = false;
};

// Fails on every rank unless all pass the same `facts`. The message quotes this rank's.
void require_same(Peers& world, const std::string& facts);

// A gather for loading. It first makes sure that no rank has failed, or is about to send another size.
template <class T>
std::vector<T> gather_in_step(Peers& world, const T& own) {
  require_same(world, "about to compare sizes of " + std::to_string(sizeof own) + " bytes");
  return world.gather(own);
}

// Runs `load` on every rank. If it throws an Error on any, it ends on the others at their next
// require_same(), and all ranks return the first such message. If some rank has already finished loading, no
// retry is possible, and the message is thrown as an Error.
std::optional<std::string> try_together(Peers& world, const std::function<void()>& load);

// This process's rank and its process groups, within its pipeline stage. All ranks must make the same calls,
// except where noted.
class Ranks {
 public:
  // `sharers` is the number of ranks, this one included, that share the back end's memory.
  Ranks(Backend& backend, std::unique_ptr<Peers> world, RankLayout layout, int sharers, bool is_one_host);

  const RankLayout& layout() const { return layout_; }
  int rank() const { return world_->rank(); }
  Peers& world() const { return *world_; }  // for messages between the hosts

  const ProcessGroup& tensor() const { return tensor_; }
  const ProcessGroup& context() const { return context_; }
  const ProcessGroup& kv_shards() const { return kv_shards_; }
  const ProcessGroup& experts() const { return experts_; }
  // The process group whose batch equals this rank's. Only its ranks join its collectives.
  const ProcessGroup& batch_group(bool is_split) const { return is_split ? tensor_ : replica_; }

  // Ranks that share a device each count an equal part of its memory. These give the smallest such part.
  std::size_t free_memory() const;
  std::size_t total_memory() const;
  // The minimum and maximum over all ranks, whose shards may be unequal. For loading only, not for rounds.
  template <class T>
  T min_over_ranks(T own) const {
    return std::ranges::min(gather_in_step(*world_, own));
  }
  template <class T>
  T max_over_ranks(T own) const {
    return std::ranges::max(gather_in_step(*world_, own));
  }
  // Whether passes of up to `rows` rows never wait for a host, and so can be captured in a graph.
  bool can_capture(int rows, std::optional<ExpertFormat> experts) const;

  struct RoundFacts {
    bool has_prefill = false;  // in this replica
    int max_tree_rows = 0;
    std::function<void()> idle_draft_pass;  // runs a drafter's pass with an empty batch
  };
  void begin_round(RoundFacts facts) { round_ = std::move(facts); }
  const RoundFacts& round() const { return round_; }

  // Agrees on the next pass with the other replicas, since MoE layers serve them all. While any is still
  // drafting, this rank joins its passes with an empty batch. A round's last pass is the target's, which has
  // no rows in an idle replica.
  void begin_pass(Pass::Kind kind, int rows, bool is_split);
  const Pass& pass() const { return pass_; }
  Exchange exchange_for(int top_k, ExpertFormat format) const;
  bool has_fused() const { return is_one_host_ && backend_.traits().host_visible_memory; }
  std::optional<Exchange> forced;  // overrides choose_exchange()

  // Waits for the device and downloads `values`. The result is valid until the next call.
  std::span<const int> fetch(DeviceSpan<int> values) { return fetched_.fetch(values); }

  // For the fused exchange: a window with two slots of at least `slot_bytes` for each rank, and a counter
  // that tells this use from earlier ones.
  struct Mailboxes {
    Window& window;
    std::size_t slot_bytes;
    std::uint32_t turn;  // wraps around
  };
  Mailboxes mailboxes(std::size_t slot_bytes);

 private:
  ProcessGroup group(int colour, int size) const;

  Backend& backend_;
  std::unique_ptr<Peers> world_;
  RankLayout layout_;
  int sharers_;
  bool is_one_host_;
  bool is_direct_;  // no two ranks share a device
  ProcessGroup tensor_;
  ProcessGroup context_;
  ProcessGroup kv_shards_;
  ProcessGroup replica_;
  ProcessGroup experts_;
  Downloader fetched_;
  RoundFacts round_;
  Pass pass_;
  std::unique_ptr<Window> window_;
  std::size_t slot_bytes_ = 0;
  std::uint32_t window_uses_ = 0;
};

}  // namespace forerun
