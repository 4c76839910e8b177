#pragma once

#include <array>
#include <string_view>

namespace forerun {

// The sizes of tensor, data, context and expert parallelism. In attention, a rank's number is (replica * cp +
// context rank) * tp + tensor rank. In MoE layers, it is expert-parallel rank * expert_split() + its slice of
// each expert. With pipeline stages, all that describes one stage.
struct RankLayout {
  int tp = 1;
  int dp = 1;
  int cp = 1;
  int ep = 1;
  int pp = 1;
  // Consecutive ranks that shard the KV. With tp > 1 they are some of the tensor ranks, else ranks of their
  // own.
  int dcp = 1;

  int all_ranks() const { return pp * ranks(); }
  int ranks() const { return dp * replica_ranks(); }
  int replica_ranks() const { return (tp > 1 ? tp : dcp) * cp; }
  int expert_split() const { return ranks() / ep; }  // the ranks over which each expert is sharded
};

// How MoE dispatch and combine move rows between ranks.
enum class Exchange { kAllGather, kAllToAll, kLowLatency, kFused };
constexpr std::array<std::string_view, 4> kExchangeNames{"all-gather", "all-to-all", "low-latency", "fused"};

enum class ExpertFormat { kOther, kW8A8, kW4A8 };

// The inputs of choose_exchange(). They are the same on all ranks, so all choose alike.
struct ExchangeFacts {
  RankLayout layout;
  bool is_fast = false;  // the interconnect is fast: all ranks are on one host
  bool has_fused = false;
  int top_k = 0;            // experts per row
  int capacity = 0;         // low_latency_capacity()
  int rows = 0;             // of the largest replica's batch
  bool is_prefill = false;  // in any replica
  ExpertFormat format = ExpertFormat::kOther;
};

// The most rows of the low-latency exchange, for a replica that verifies up to `tree_rows` in a round.
int low_latency_capacity(int tree_rows, int tp);

bool can_exchange(const RankLayout& layout);  // whether any exchange supports this layout
Exchange choose_exchange(const ExchangeFacts& facts);

}  // namespace forerun
