#include "schedule/kv_cache_manager.h"

#include <algorithm>
#include <utility>

namespace forerun {

KvCacheManager::Key KvCacheManager::next_key(const BlockChain& chain, std::span<const Token> tokens,
                                             int count) {
  Key key{.before = chain.last_prefix, .salt = chain.known == 0 ? chain.salt : ""};
  key.tokens.fill(-1);
  const int first = kBlockTokens * chain.known;
  std::ranges::copy(tokens.subspan(first, count + 1), key.tokens.begin());
  std::ranges::copy(tiles_between(chain.tiles, first, first + count + 1), std::back_inserter(key.tiles));
  return key;
}

// Returns the key's prefix id, which is new unless the key is already cached.
std::int64_t KvCacheManager::add_prefix(const Key& key) {
  const auto [entry, is_new] = prefix_of_.emplace(key, ++last_prefix_);
  if (is_new) key_of_.emplace(entry->second, key);
  return entry->second;
}

void KvCacheManager::match_tail(BlockChain& chain, std::span<const Token> tokens) {
  const int left = static_cast<int>(tokens.size()) - chain.known * kBlockTokens;
  for (int count = std::min(left, kBlockTokens) - 1; count > 0; --count) {
    const auto found = prefix_of_.find(next_key(chain, tokens, count));
    if (found == prefix_of_.end() || !snapshots_.has(found->second)) continue;
    chain.tail_prefix = found->second;
    chain.tail_tokens = count;
    return;
  }
}

// The longest prefix, in blocks, whose sliding window and recurrent snapshot are cached too.
int KvCacheManager::usable(const std::vector<std::int64_t>& prefixes) const {
  int best = 0;
  for (int end = 1, first_whole = 0; end <= std::ssize(prefixes); ++end) {
    if (kinds_.window > 0 && !windows_.has(prefixes[end - 1])) first_whole = end;
    if (first_whole <= first_in_window(end * kBlockTokens) &&
        (!kinds_.is_recurrent || snapshots_.has(prefixes[end - 1])))
      best = end;
  }
  return best;
}

BlockChain KvCacheManager::match_prefix(std::span<const Token> tokens, const std::string& salt,
                                        std::vector<PromptTile> tiles) {
  BlockChain chain{.salt = salt,
                   .tiles = std::move(tiles),
                   .prompt_blocks = ceil_div(static_cast<int>(tokens.size()), kBlockTokens)};
  std::vector<std::int64_t> prefixes;
  for (; chain.known < (std::ssize(tokens) - 1) / kBlockTokens; ++chain.known) {
    const auto found = prefix_of_.find(next_key(chain, tokens));
    if (found == prefix_of_.end()) break;
    prefixes.push_back(chain.last_prefix = found->second);
  }
  if (kinds_.is_recurrent) match_tail(chain, tokens);
  chain.matched = chain.known;
  if (chain.tail_tokens == 0) chain.known = usable(prefixes);
  chain.last_prefix = chain.known > 0 ? prefixes[chain.known - 1] : 0;
  while (chain.size() < chain.known) chain.blocks.push_back(blocks_.share(prefixes[chain.size()]));
  if (chain.tail_tokens > 0) chain.blocks.push_back(blocks_.share(chain.tail_prefix));
  chain.expired = first_in_window(chain.known * kBlockTokens);
  while (chain.windows_end() < chain.known)
    chain.windows.push_back(windows_.share(prefixes[chain.windows_end()]));
  return chain;
}

bool KvCacheManager::extend_windows(BlockChain& chain, int blocks) {
  if (kinds_.window == 0 || chain.windows_end() >= blocks) return false;
  chain.windows.push_back(windows_.allocate());
  return true;
}

// Snapshots go where a later request is likely to diverge from this one: where this one diverged from the
// cache, and near the end, since a conversation continues or has its last turn edited.
int KvCacheManager::start_prefill(BlockChain& chain, int length, int history) {
  if (!kinds_.is_recurrent) return -1;
  const int cached = chain.matched_tokens();
  const int start =
      cached > 0 ? snapshots_.share(chain.tail_tokens > 0 ? chain.tail_prefix : chain.last_prefix) : -1;
  if (std::exchange(chain.tail_tokens, 0) > 0) {
    blocks_.clear_prefix(chain.blocks.back());
    snapshots_.clear_prefix(start);
    forget(chain.tail_prefix);
  }
  static_assert(kMaxSnapshotPoints == 8);
  // If the last turn starts in a tail's block, that block's end is the nearest place.
  const int last_turn = std::min(std::max(history, round_up(cached, kBlockTokens)), length - 1);
  for (const int end : {length - 1, chain.matched * kBlockTokens, last_turn, length - 64, length - 256,
                        length - 1024, length - 4096, length > 2048 ? length / 2 : 0}) {
    const int point = end / kBlockTokens * kBlockTokens;
    if (most_idle_ > 0 && point > cached && snapshots_.free() > 0 &&
        std::ranges::count(chain.snapshot_points, point, &SnapshotPoint::length) == 0)
      chain.snapshot_points.push_back({point, snapshots_.allocate()});
  }
  std::ranges::sort(chain.snapshot_points, std::greater(), &SnapshotPoint::length);
  if (start >= 0) snapshots_.release(start);
  return start;
}

void KvCacheManager::extend(BlockChain& chain) {
  if (blocks_.free() == blocks_.idle()) evict_lru();
  chain.blocks.push_back(blocks_.allocate());
}

// If another request has already cached the same tokens, this chain's block stays private.
void KvCacheManager::publish(BlockChain& chain, std::span<const Token> tokens, int cached) {
  for (; most_idle_ > 0 && chain.known < cached / kBlockTokens; ++chain.known) {
    chain.last_prefix = add_prefix(next_key(chain, tokens));
    blocks_.set_prefix(chain.blocks[chain.known], chain.last_prefix);
    if (kinds_.window > 0) windows_.set_prefix(chain.windows[chain.known - chain.expired], chain.last_prefix);
    if (chain.snapshot_points.empty() ||
        chain.snapshot_points.back().length > (chain.known + 1) * kBlockTokens)
      continue;
    snapshots_.set_prefix(chain.snapshot_points.back().snapshot, chain.last_prefix);
    snapshots_.release(chain.snapshot_points.back().snapshot);
    chain.snapshot_points.pop_back();
  }
  for (; !chain.windows.empty() && chain.expired < first_in_window(cached); ++chain.expired) {
    windows_.release(chain.windows.front(),
                     chain.expired < chain.prompt_blocks ? LruPool::kGeneral : LruPool::kDecoded);
    chain.windows.pop_front();
  }
}

// A tail has no sliding window, so a model with both kinds of layer leaves none.
int KvCacheManager::publish_end(BlockChain& chain, std::span<const Token> tokens, int cached) {
  const int count = cached % kBlockTokens;
  if (!kinds_.is_recurrent || most_idle_ == 0 || snapshots_.free() == 0 || (count > 0 && kinds_.window > 0))
    return -1;
  const std::int64_t prefix = count > 0 ? add_prefix(next_key(chain, tokens, count)) : chain.last_prefix;
  if (count > 0) blocks_.set_prefix(chain.blocks[chain.known], prefix);
  if (snapshots_.has(prefix)) return -1;
  const int snapshot = snapshots_.allocate();
  snapshots_.set_prefix(snapshot, prefix);
  snapshots_.release(snapshot);
  return snapshot;
}

// Blocks are released last to first, so that the end of a prefix is evicted before its start.
void KvCacheManager::release(BlockChain& chain) {
  for (; !chain.blocks.empty(); chain.blocks.pop_back()) blocks_.release(chain.blocks.back());
  for (const int window : chain.windows) windows_.release(window);
  for (const SnapshotPoint& point : chain.snapshot_points) snapshots_.release(point.snapshot);
  chain = {};
  while (blocks_.idle() > most_idle_) evict_lru();
}

}  // namespace forerun
