#pragma once

#include <array>
#include <optional>
#include <string_view>

namespace forerun {

// Rank (replica * cp + context) * tp + tensor in attention is rank part * expert_split() + slice among the
// experts.
struct RankLayout {
  int tp = 1;
  int dp = 1;
  int cp = 1;
  int ep = 1;

  int ranks() const { return tp * dp * cp; }
  int replica_ranks() const { return tp * cp; }
  int expert_split() const { return ranks() / ep; }  // so many ranks share each expert
};

// How rows reach the ranks of their experts.
enum class Exchange { kAllGather, kAllToAll, kLowLatency, kFused };
constexpr std::array<std::string_view, 4> kExchangeNames{"all-gather", "all-to-all", "low-latency", "fused"};

enum class ExpertFormat { kOther, kW8A8, kW4A8 };

// All ranks know the same, so all choose alike.
struct ExchangeFacts {
  RankLayout layout;
  bool is_fast = false;  // the fabric: all ranks are on one host
  bool has_fused = false;
  int top_k = 0;            // experts, by each row
  int capacity = 0;         // low_latency_capacity()
  int rows = 0;             // the most of any replica
  bool is_prefill = false;  // in any replica
  ExpertFormat format = ExpertFormat::kOther;
};

// For a replica that verifies at most so many rows in a round.
int low_latency_capacity(int tree_rows, int tp);

bool can_exchange(const RankLayout& layout);  // else no exchange serves it
Exchange choose_exchange(const ExchangeFacts& facts);

}  // namespace forerun
