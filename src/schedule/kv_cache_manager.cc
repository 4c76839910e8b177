#include "schedule/kv_cache_manager.h"

#include <algorithm>
#include <utility>

namespace forerun {

KvCacheManager::Key KvCacheManager::next_key(const BlockChain& chain, std::span<const Token> tokens) {
  Key key{.before = chain.tail, .salt = chain.known == 0 ? chain.salt : ""};
  std::ranges::copy(tokens.subspan(std::size_t{kBlockTokens} * chain.known, key.tokens.size()),
                    key.tokens.begin());
  return key;
}

// Of the blocks with these names.
int KvCacheManager::usable(const std::vector<std::int64_t>& names) const {
  int best = 0;
  for (int end = 1, first_whole = 0; end <= std::ssize(names); ++end) {
    if (kinds_.window > 0 && !windows_.has(names[end - 1])) first_whole = end;
    if (first_whole <= first_in_window(end * kBlockTokens) &&
        (!kinds_.is_recurrent || snapshots_.has(names[end - 1])))
      best = end;
  }
  return best;
}

BlockChain KvCacheManager::share(std::span<const Token> tokens, const std::string& salt) {
  BlockChain chain{.salt = salt, .of_prompt = ceil_div(static_cast<int>(tokens.size()), kBlockTokens)};
  std::vector<std::int64_t> names;
  for (; chain.known < (std::ssize(tokens) - 1) / kBlockTokens; ++chain.known) {
    const auto found = by_key_.find(next_key(chain, tokens));
    if (found == by_key_.end()) break;
    chain.blocks.push_back(found->second);
    names.push_back(chain.tail = contents_.at(found->second).name);
  }
  chain.matched = std::exchange(chain.known, usable(names));
  chain.blocks.resize(chain.known);
  chain.tail = chain.known > 0 ? names[chain.known - 1] : 0;
  for (const int block : chain.blocks) {
    Content& content = contents_.at(block);
    if (content.users++ == 0) idle_.erase(content.idle);
  }
  chain.expired = first_in_window(chain.known * kBlockTokens);
  while (chain.windows_end() < chain.known)
    chain.windows.push_back(windows_.share(names[chain.windows_end()]));
  return chain;
}

bool KvCacheManager::extend_windows(BlockChain& chain, int blocks) {
  if (kinds_.window == 0 || chain.windows_end() >= blocks) return false;
  chain.windows.push_back(windows_.take());
  return true;
}

// Where the next request will part from this one is not known. It may be where this one parted from the last,
// and is likelier near the end: a conversation goes on, or its last turn is edited.
int KvCacheManager::plan_snapshots(BlockChain& chain, int length, int history) {
  if (!kinds_.is_recurrent) return -1;
  const int start = chain.known > 0 ? snapshots_.share(chain.tail) : -1;
  static_assert(kMaxSnapshotPoints == 8);
  for (const int end : {length - 1, chain.matched * kBlockTokens, history, length - 64, length - 256,
                        length - 1024, length - 4096, length > 2048 ? length / 2 : 0}) {
    const int mark = end / kBlockTokens * kBlockTokens;
    if (most_idle_ > 0 && mark > chain.known * kBlockTokens && snapshots_.free() > 0 &&
        std::ranges::count(chain.snapshot_points, mark, &SnapshotPoint::length) == 0)
      chain.snapshot_points.push_back({mark, snapshots_.take()});
  }
  std::ranges::sort(chain.snapshot_points, std::greater(), &SnapshotPoint::length);
  if (start >= 0) snapshots_.release(start);
  return start;
}

void KvCacheManager::extend(BlockChain& chain) {
  if (pool_.free() == 0) forget_oldest();
  chain.blocks.push_back(pool_.take());
}

// Where another request was first with the same text, the chain's own block stays private.
void KvCacheManager::publish(BlockChain& chain, std::span<const Token> tokens, int cached) {
  for (; most_idle_ > 0 && chain.known < cached / kBlockTokens; ++chain.known) {
    const auto [entry, is_new] = by_key_.emplace(next_key(chain, tokens), chain.blocks[chain.known]);
    if (is_new) contents_.emplace(entry->second, Content{entry->first, ++last_name_, 1, {}});
    chain.tail = contents_.at(entry->second).name;
    if (kinds_.window > 0) windows_.give_name(chain.windows[chain.known - chain.expired], chain.tail);
    if (chain.snapshot_points.empty() ||
        chain.snapshot_points.back().length > (chain.known + 1) * kBlockTokens)
      continue;
    snapshots_.give_name(chain.snapshot_points.back().snapshot, chain.tail);
    snapshots_.release(chain.snapshot_points.back().snapshot);
    chain.snapshot_points.pop_back();
  }
  for (; !chain.windows.empty() && chain.expired < first_in_window(cached); ++chain.expired) {
    windows_.release(chain.windows.front(),
                     chain.expired < chain.of_prompt ? LruPool::kGeneral : LruPool::kWithinAnswers);
    chain.windows.pop_front();
  }
}

// The end of a text goes first, since it is of no use without the start.
void KvCacheManager::release(BlockChain& chain) {
  for (; !chain.blocks.empty(); chain.blocks.pop_back()) {
    const auto content = contents_.find(chain.blocks.back());
    if (content == contents_.end()) {
      pool_.give_back(chain.blocks.back());
    } else if (--content->second.users == 0) {
      content->second.idle = idle_.insert(idle_.end(), content->first);
    }
  }
  for (const int window : chain.windows) windows_.release(window);
  for (const SnapshotPoint& mark : chain.snapshot_points) snapshots_.release(mark.snapshot);
  chain = {};
  while (std::ssize(idle_) > most_idle_) forget_oldest();
}

void KvCacheManager::forget_oldest() {
  const int block = idle_.front();
  idle_.pop_front();
  by_key_.erase(contents_.extract(block).mapped().key);
  pool_.give_back(block);
}

}  // namespace forerun
