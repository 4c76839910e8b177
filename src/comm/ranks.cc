#include "comm/ranks.h"

#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "base/check.h"
#include "base/fail.h"

namespace forerun {
namespace {

// A rank that has failed sends this in place of a hash, to the other ranks' require_same().
constexpr std::size_t kFailed = std::numeric_limits<std::size_t>::max();

// Not an Error, so that code which recovers from Errors lets it through to try_together().
struct OtherRankFailed : std::exception {};

}  // namespace

void require_same(Peers& world, const std::string& facts) {
  const std::vector<std::size_t> all = world.gather(std::hash<std::string>()(facts));
  if (std::ranges::count(all, kFailed) > 0) throw OtherRankFailed();
  const auto other = std::ranges::find_if(all, [&](std::size_t hash) { return hash != all[0]; });
  if (other == all.end()) return;
  fail(
      "rank {} is unlike rank 0 (here: {}); give all ranks the same flags, model files and trained drafters, "
      "and CPUs that differ the same FORERUN_CPU",
      other - all.begin(), facts);
}

std::optional<std::string> try_together(Peers& world, const std::function<void()>& load) {
  struct Outcome {
    bool has_finished = false;
    std::array<char, 2048> error{};  // ends with a zero
  };
  Outcome own;
  try {
    load();
    own.has_finished = true;
    require_same(world, "done with loading");
    return std::nullopt;
  } catch (const Error& error) {
    std::string_view(error.what()).copy(own.error.data(), own.error.size() - 1);
    world.gather(kFailed);
  } catch (const OtherRankFailed&) {
    own.error = {};
  }
  const std::vector<Outcome> all = world.gather(own);
  const auto first = std::ranges::find_if(all, [](const Outcome& each) { return each.error[0] != 0; });
  FORERUN_CHECK(first != all.end());
  std::string message = fmt::format("rank {}: {}", first - all.begin(), first->error.data());
  // Discarding a finished engine tells the other ranks to stop, so there can be no second try.
  if (std::ranges::any_of(all, &Outcome::has_finished)) fail("{}", message);
  return message;
}

Ranks::Ranks(Backend& backend, std::unique_ptr<Peers> world, RankLayout layout, int sharers, bool is_one_host)
    : backend_(backend),
      world_(std::move(world)),
      layout_(layout),
      sharers_(sharers),
      is_one_host_(is_one_host),
      is_direct_(std::ranges::max(world_->gather(sharers)) == 1),
      tensor_(group(rank() / layout.tp, layout.tp)),
      context_(group(rank() / layout.replica_ranks() * layout.tp + rank() % layout.tp, layout.cp)),
      kv_shards_(group(rank() / layout.dcp, layout.dcp)),
      replica_(group(rank() / layout.replica_ranks(), layout.replica_ranks())),
      experts_(backend, world_->split(0), is_direct_),
      fetched_(backend) {}

// A group of one rank gets no NCCL communicator: it would never be used, and takes long to create.
ProcessGroup Ranks::group(int colour, int size) const {
  return {backend_, world_->split(colour), is_direct_ && size > 1};
}

std::size_t Ranks::free_memory() const {
  // This is also a barrier, so the other ranks' allocations are done. It fails if a rank took another path
  // through loading.
  require_same(*world_, "about to size its memory");
  return min_over_ranks(backend_.free_memory() / sharers_);
}

std::size_t Ranks::total_memory() const { return min_over_ranks(backend_.total_memory() / sharers_); }

bool Ranks::can_capture(int rows, std::optional<ExpertFormat> experts) const {
  if (!is_direct_ || !experts) return is_direct_;
  const ExchangeFacts facts{.layout = layout_,
                            .is_fast = is_one_host_,
                            .capacity = low_latency_capacity(round_.max_tree_rows, layout_.tp),
                            .rows = rows,
                            .format = *experts};
  return layout_.dp == 1 && forced.value_or(choose_exchange(facts)) != Exchange::kAllToAll;
}

void Ranks::begin_pass(Pass::Kind kind, int rows, bool is_split) {
  const Pass own{kind, rows, ceil_div(rows, batch_group(is_split).size()), round_.has_prefill};
  pass_ = own;
  while (layout_.dp > 1) {
    const std::vector<Pass> all = world_->gather(own);
    pass_ = {std::ranges::min(all, {}, &Pass::kind).kind};
    for (const Pass& other : all) {
      pass_.is_prefill |= other.is_prefill;
      if (other.kind != pass_.kind) continue;
      pass_.rows = std::max(pass_.rows, other.rows);
      pass_.slice_rows = std::max(pass_.slice_rows, other.slice_rows);
    }
    if (pass_.kind == kind) return;
    round_.idle_draft_pass();
  }
}

Exchange Ranks::exchange_for(int top_k, ExpertFormat format) const {
  return forced.value_or(choose_exchange({layout_, is_one_host_, has_fused(), top_k,
                                          low_latency_capacity(round_.max_tree_rows, layout_.tp), pass_.rows,
                                          pass_.is_prefill, format}));
}

Ranks::Mailboxes Ranks::mailboxes(std::size_t slot_bytes) {
  if (slot_bytes > slot_bytes_) {
    window_.reset();
    window_uses_ = 0;
    slot_bytes_ = std::bit_ceil(slot_bytes);
    window_ = experts_.peers().open_window(2 * slot_bytes_ * layout_.ranks());
  }
  return {*window_, slot_bytes_, ++window_uses_};
}

}  // namespace forerun
