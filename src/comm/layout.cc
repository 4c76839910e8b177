#include "comm/layout.h"

#include "base/host_device.h"

namespace forerun {

int low_latency_capacity(int tree_rows, int tp) {
  constexpr int kMaxRowsPerRank = 512;
  return tp * lesser(ceil_div(tree_rows, tp), kMaxRowsPerRank);
}

bool can_exchange(const RankLayout& layout) { return layout.dp == 1 || layout.expert_split() == 1; }

Exchange choose_exchange(const ExchangeFacts& facts) {
  constexpr int kMaxFusedRanks = 32;
  constexpr int kMaxFusedChoices = 32'768;  // of one rank's rows
  constexpr int kManyRanks = 16;
  const RankLayout layout = facts.layout;
  if (layout.ep == 1 || layout.expert_split() > 1) return Exchange::kAllGather;
  if (facts.is_fast && facts.has_fused && layout.ep <= kMaxFusedRanks &&
      facts.format == ExpertFormat::kW8A8 &&
      ceil_div(facts.rows, layout.tp) <= kMaxFusedChoices / facts.top_k)
    return Exchange::kFused;
  if (!facts.is_prefill && facts.rows <= facts.capacity && (facts.is_fast || layout.ranks() >= kManyRanks))
    return Exchange::kLowLatency;
  if (facts.is_fast || layout.dp > 1 || facts.format == ExpertFormat::kW4A8) return Exchange::kAllToAll;
  return Exchange::kAllGather;
}

}  // namespace forerun
