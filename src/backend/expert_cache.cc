#include "backend/expert_cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace forerun {

void ExpertCache::resize(int slots) {
  const std::vector<std::uint32_t> uses(uses_.begin(), uses_.end());
  std::vector<int> ranking(uses.size());
  std::iota(ranking.begin(), ranking.end(), 0);
  std::ranges::sort(ranking, std::greater(), [&](int expert) { return std::pair(uses[expert], -expert); });
  for (int i = 0; i < std::ssize(ranking); ++i) slots_[ranking[i]] = i < slots ? i : -1;
}

void ExpertCache::end_round() {
  constexpr std::uint32_t kHalfLife = 512;  // rounds
  if (++rounds_ % kHalfLife != 0) return;
  for (std::atomic<std::uint32_t>& uses : uses_) uses -= uses / 2;
}

std::optional<ExpertCache::Swap> ExpertCache::swap() {
  Swap swap{-1, -1};
  double least = INFINITY;
  double most = 0;
  for (int expert = 0; expert < std::ssize(slots_); ++expert) {
    const double uses = uses_[expert].load(std::memory_order_relaxed);
    if (slots_[expert] >= 0 && uses < least) {
      least = uses;
      swap.evicted = expert;
    } else if (slots_[expert] < 0 && uses > most) {
      most = uses;
      swap.admitted = expert;
    }
  }
  // The difference of two Poisson counts has a standard deviation of sqrt(most + least).
  if (most - least <= 1 + 2 * std::sqrt(most + least)) return std::nullopt;
  std::swap(slots_[swap.evicted], slots_[swap.admitted]);
  return swap;
}

}  // namespace forerun
