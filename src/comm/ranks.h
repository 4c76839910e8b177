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

// One pass over a model's layers, as far as the experts' exchange must know it.
struct Pass {
  enum class Kind { kDraft, kTarget };

  Kind kind = Kind::kTarget;
  int rows = 0;        // these two are the most of any replica
  int slice_rows = 0;  // that a rank sends to the experts
  bool is_prefill = false;
};

// Fails on every rank unless all give the same `facts`, which name this rank's in the message.
void require_same(Peers& world, const std::string& facts);

// Runs `load` on every rank. If it throws an Error on any, it ends on the others at their next
// require_same(), and all ranks return the first such message. If some rank has already finished loading, no
// retry is possible, and the message is thrown as an Error.
std::optional<std::string> try_together(Peers& world, const std::function<void()>& load);

// This process's place among several, and its groups. All make the same calls, except where noted.
class Ranks {
 public:
  // So many ranks, this one included, share the back end's memory.
  Ranks(Backend& backend, std::unique_ptr<Peers> world, RankLayout layout, int sharers, bool is_one_host);

  const RankLayout& layout() const { return layout_; }
  int rank() const { return world_->rank(); }
  Peers& world() const { return *world_; }  // for words between the hosts

  const ProcessGroup& tensor() const { return tensor_; }
  const ProcessGroup& context() const { return context_; }
  const ProcessGroup& experts() const { return experts_; }
  // Those that have the same rows as this rank. Only they call it.
  const ProcessGroup& twins(bool is_split) const { return is_split ? tensor_ : replica_; }

  // Ranks that share a device each count an equal part of its memory. These give the smallest such part.
  std::size_t free_memory() const;
  std::size_t total_memory() const;
  // Over all ranks, whose shares of a model may be unequal. They are for loading, and not for rounds.
  template <class T>
  T least(T own) const {
    require_same(*world_, "about to compare sizes");
    return std::ranges::min(world_->gather(own));
  }
  template <class T>
  T most(T own) const {
    require_same(*world_, "about to compare sizes");
    return std::ranges::max(world_->gather(own));
  }
  // Whether passes of up to so many rows can be captured: nothing in them then waits for a host.
  bool can_capture(int rows, std::optional<ExpertFormat> experts) const;

  struct RoundFacts {
    bool has_prompts = false;  // in this replica
    int max_tree_rows = 0;
    std::function<void()> draft_idly;  // a drafter's pass without rows
  };
  void begin_round(RoundFacts facts) { round_ = std::move(facts); }
  const RoundFacts& round() const { return round_; }

  // For layers with experts, which also serve the other replicas. Those may be drafting still, so this rank
  // first joins their passes idly. A round's last pass is the target's, with no rows in an idle replica.
  void begin_pass(Pass::Kind kind, int rows, bool is_split);
  const Pass& pass() const { return pass_; }
  Exchange exchange_for(int top_k, ExpertFormat format) const;
  bool has_fused() const { return is_one_host_ && backend_.traits().host_visible_memory; }
  std::optional<Exchange> forced;

  std::vector<int> fetch(DeviceSpan<int> values);  // one for each rank; it waits for the device

  // For the fused exchange: two slots of at least this size for each rank, and a number that tells this use
  // from earlier ones.
  struct Mailboxes {
    Window& window;
    std::size_t slot_bytes;
    std::uint32_t turn;  // it wraps round
  };
  Mailboxes mailboxes(std::size_t slot_bytes);

 private:
  ProcessGroup group(int colour, int size) const;

  Backend& backend_;
  std::unique_ptr<Peers> world_;
  RankLayout layout_;
  int sharers_;
  bool is_one_host_;
  bool is_direct_;
  ProcessGroup tensor_;
  ProcessGroup context_;
  ProcessGroup replica_;
  ProcessGroup experts_;
  Downloader fetched_;
  RoundFacts round_;
  Pass pass_;
  std::unique_ptr<Window> window_;
  std::size_t slot_bytes_ = 0;
  std::uint32_t window_turns_ = 0;
};

}  // namespace forerun
