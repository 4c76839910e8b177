#include "schedule/kv_cache_manager.h"

#include <algorithm>
#include <utility>

#include "base/sha256.h"

namespace forerun {
namespace {

// A later turn often differs from this one within the prompt's last few tokens, where a template starts the
// answer.
constexpr int kLastTurnTokens = 64;

template <class T>
void append_bytes(std::string& key, std::span<const T> values) {
  key.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

// The prefix that ends `count` tokens after the chain's known blocks. It includes the next token, since
// EAGLE's KV for a token depends on the next one. It also includes the overlapping tiles, since all
// placeholders have one id.
Prefix next_prefix(const BlockChain& chain, std::span<const Token> tokens, int count) {
  const int first = chain.block_tokens * chain.known();
  const std::span<const PromptTile> tiles = tiles_between(chain.tiles, first, first + count + 1);
  std::string key;
  append_bytes<int>(key, std::array{first, count, static_cast<int>(tiles.size())});
  append_bytes(key, tokens.subspan(first, count + 1));
  for (const PromptTile& tile : tiles) {
    append_bytes<int>(key, std::array{tile.position, tile.lines, tile.columns, tile.key.index});
    append_bytes<std::uint8_t>(key, tile.key.image);
  }
  first == 0 ? append_bytes<char>(key, chain.salt) : append_bytes<std::uint8_t>(key, chain.prefixes.back());
  return sha256(key);
}

}  // namespace

KvCacheManager::KvCacheManager(const Limits& limits, CacheKinds kinds, DiskProbe is_on_disk)
    : block_tokens_(limits.block_tokens()),
      most_idle_(limits.idle_blocks),
      kinds_(kinds),
      restore_costs_(limits.tiers.restore_costs),
      // A prompt takes all its blocks at once, but its windows chunk by chunk.
      pools_{{{kBlockEntry, limits.blocks, limits.tiers, limits.blocks_per_sequence()},
              {kWindowEntry, limits.window_blocks(kinds.window), limits.tiers,
               ceil_div(limits.prefill_chunk, block_tokens_)},
              {kSnapshotEntry, limits.snapshots, limits.tiers, 2 * kMaxSnapshotPoints}}},
      is_on_disk_(std::move(is_on_disk)) {}

BlockChain KvCacheManager::find_prefix(std::span<const Token> tokens, const std::string& salt,
                                       std::vector<PromptTile> tiles, auto has) const {
  const auto length = static_cast<int>(tokens.size());
  BlockChain chain{.salt = salt,
                   .tiles = std::move(tiles),
                   .block_tokens = block_tokens_,
                   .prompt_blocks = ceil_div(length, block_tokens_)};
  while (chain.known() < (length - 1) / block_tokens_) {
    const Prefix prefix = next_prefix(chain, tokens, block_tokens_);
    if (!has(kBlockEntry, prefix)) break;
    chain.prefixes.push_back(prefix);
  }
  chain.matched = chain.known();
  for (int count = std::min(length - chain.known() * block_tokens_, block_tokens_) - 1;
       kinds_.is_recurrent && count > 0 && chain.tail_tokens == 0; --count) {
    chain.tail_prefix = next_prefix(chain, tokens, count);
    if (!has(kBlockEntry, chain.tail_prefix) || !has(kSnapshotEntry, chain.tail_prefix)) continue;
    const auto has_window = [&](const Prefix& prefix) { return has(kWindowEntry, prefix); };
    const auto window = chain.prefixes.begin() + first_in_window(chain.known() * block_tokens_ + count);
    if (kinds_.window == 0 ||
        (has_window(chain.tail_prefix) && std::all_of(window, chain.prefixes.end(), has_window)))
      chain.tail_tokens = count;
  }
  // Without a tail, the match ends at the last block whose sliding window and recurrent snapshot are cached
  // too.
  for (int checked = chain.known(); chain.tail_tokens == 0 && chain.known() > 0;) {
    if (kinds_.is_recurrent && !has(kSnapshotEntry, chain.prefixes.back())) {
      chain.prefixes.pop_back();
    } else if (checked = std::min(checked, chain.known());
               kinds_.window == 0 || checked <= first_in_window(chain.matched_tokens())) {
      break;
    } else if (!has(kWindowEntry, chain.prefixes[--checked])) {
      chain.prefixes.resize(checked);
    }
  }
  chain.expired = first_in_window(chain.matched_tokens());
  return chain;
}

void KvCacheManager::for_each_entry(const BlockChain& chain, auto visit) const {
  for (const Prefix& prefix : chain.prefixes) visit(kBlockEntry, prefix);
  if (chain.tail_tokens > 0) visit(kBlockEntry, chain.tail_prefix);
  for (int index = chain.expired; index < chain.known(); ++index) visit(kWindowEntry, chain.prefixes[index]);
  if (chain.tail_tokens > 0 && kinds_.window > 0) visit(kWindowEntry, chain.tail_prefix);
  if (kinds_.is_recurrent && chain.matched_tokens() > 0) visit(kSnapshotEntry, chain.end_prefix());
}

BlockChain KvCacheManager::match_prefix(std::span<const Token> tokens, const std::string& salt,
                                        std::vector<PromptTile> tiles) {
  BlockChain chain =
      find_prefix(tokens, salt, std::move(tiles), [this](EntryKind kind, const Prefix& prefix) {
        const TieredPool& pool = pools_[kind];
        return kind == kSnapshotEntry && pool.free() == 0 ? pool.is_on_device(prefix) : pool.has(prefix);
      });
  double restore_cost = 0;
  for_each_entry(chain, [&](EntryKind kind, const Prefix& prefix) {
    if (!pools_[kind].is_on_device(prefix)) restore_cost += restore_costs_[kind];
  });
  if (restore_cost > 0) {
    BlockChain on_device = find_prefix(
        tokens, salt, chain.tiles,
        [this](EntryKind kind, const Prefix& prefix) { return pools_[kind].is_on_device(prefix); });
    if (restore_cost > chain.matched_tokens() - on_device.matched_tokens()) chain = std::move(on_device);
  }
  for_each_entry(chain, [&](EntryKind kind, const Prefix& prefix) {
    if (kind == kSnapshotEntry) return;
    const int number = pools_[kind].is_on_device(prefix) ? pools_[kind].share(prefix) : BlockChain::kOnHost;
    kind == kBlockEntry ? chain.blocks.push_back(number) : chain.windows.push_back(number);
  });
  return chain;
}

// All slots are held first, since making room on the device spills other entries to the host.
void KvCacheManager::restore(BlockChain& chain) {
  for_each_entry(chain, [&](EntryKind kind, const Prefix& prefix) {
    if (!pools_[kind].is_on_device(prefix)) pools_[kind].hold_slot(prefix, true);
  });
  int block = 0;
  int window = 0;
  for_each_entry(chain, [&](EntryKind kind, const Prefix& prefix) {
    TieredPool& pool = pools_[kind];
    if (kind == kSnapshotEntry) {
      if (!pool.is_on_device(prefix)) pool.release(pool.restore(prefix));  // start_prefill() takes it next
      return;
    }
    int& number = kind == kBlockEntry ? chain.blocks[block++] : chain.windows[window++];
    if (number == BlockChain::kOnHost) number = pool.restore(prefix);
  });
}

std::int64_t KvCacheManager::load_prefix(std::span<const Token> tokens, const std::string& salt,
                                         std::vector<PromptTile> tiles) {
  if (!is_on_disk_) return 0;
  const BlockChain chain =
      find_prefix(tokens, salt, std::move(tiles), [this](EntryKind kind, const Prefix& prefix) {
        return pools_[kind].has(prefix) || is_on_disk_(kind, prefix);
      });
  for_each_entry(chain, [&](EntryKind kind, const Prefix& prefix) { pools_[kind].hold_slot(prefix, false); });
  bool waits = false;
  for_each_entry(chain, [&](EntryKind kind, const Prefix& prefix) {
    TieredPool& pool = pools_[kind];
    const bool is_missing = !pool.has(prefix) && !pool.is_loading(prefix);
    if (const std::optional<DiskJob> job = is_missing ? pool.load(prefix) : std::nullopt) {
      new_loads_.push_back(*job);
      ++started_loads_;
    }
    waits |= pool.is_loading(prefix);
  });
  return waits ? started_loads_ : 0;
}

void KvCacheManager::finish(const DiskJob& job) {
  if (job.action == DiskJob::kLoad) ++finished_loads_;
  pools_[job.kind].finish(job);
}

Transfers KvCacheManager::take_transfers(int rows, int prompts) {
  const int blocks = 8 + rows / block_tokens_ * 2;
  Transfers transfers{.disk = std::exchange(new_loads_, {})};
  for (const EntryKind kind : kEntryKinds)
    pools_[kind].take(kind == kSnapshotEntry ? 1 + prompts * kMaxSnapshotPoints : blocks, transfers);
  return transfers;
}

void KvCacheManager::keep(EntryKind kind, const Prefix& prefix, bool is_worth_a_file) {
  if (is_on_disk_ && is_worth_a_file) return pools_[kind].save(prefix);
  pools_[kind].keep(prefix);
}

bool KvCacheManager::extend_windows(BlockChain& chain, int blocks) {
  if (kinds_.window == 0 || chain.windows_end() >= blocks) return false;
  chain.windows.push_back(pools_[kWindowEntry].allocate());
  return true;
}

// Snapshots go where a later request is likely to diverge from this one: where this one diverged from the
// cache, and near the end, since a conversation continues or has its last turn edited.
int KvCacheManager::start_prefill(BlockChain& chain, int length, int history) {
  if (!kinds_.is_recurrent) return -1;
  TieredPool& snapshots = pools_[kSnapshotEntry];
  const int cached = chain.matched_tokens();
  const int start = cached > 0 ? snapshots.share(chain.end_prefix()) : -1;
  if (std::exchange(chain.tail_tokens, 0) > 0) {
    pools_[kBlockEntry].clear_prefix(chain.blocks.back());
    if (kinds_.window > 0) pools_[kWindowEntry].clear_prefix(chain.windows.back());
    snapshots.clear_prefix(start);
  }
  static_assert(kMaxSnapshotPoints == 8);
  // If the last turn starts inside the matched tail, the snapshot goes to that block's end.
  const int last_turn = std::min(std::max(history, round_up(cached, block_tokens_)), length - 1);
  chain.saved_points = {length - 1, chain.matched * block_tokens_, last_turn};
  for (int& point : chain.saved_points) point -= point % block_tokens_;
  for (const int end : {length - 1, chain.matched * block_tokens_, last_turn, length - 64, length - 256,
                        length - 1024, length - 4096, length > 2048 ? length / 2 : 0}) {
    const int point = end / block_tokens_ * block_tokens_;
    if (most_idle_ > 0 && point > cached && snapshots.free() > 0 &&
        std::ranges::count(chain.snapshot_points, point, &SnapshotPoint::length) == 0)
      chain.snapshot_points.push_back({point, snapshots.allocate()});
  }
  std::ranges::sort(chain.snapshot_points, std::greater(), &SnapshotPoint::length);
  if (start >= 0) snapshots.release_later(start);
  return start;
}

// If another request has already cached the same tokens, this chain's block stays private.
void KvCacheManager::publish(BlockChain& chain, std::span<const Token> tokens, int cached) {
  auto& [blocks, windows, snapshots] = pools_;
  while (most_idle_ > 0 && chain.known() < cached / block_tokens_) {
    const int index = chain.known();
    const Prefix prefix = chain.prefixes.emplace_back(next_prefix(chain, tokens, block_tokens_));
    if (blocks.set_prefix(chain.blocks[index], prefix)) keep(kBlockEntry, prefix);
    if (kinds_.window > 0) windows.set_prefix(chain.windows[index - chain.expired], prefix);
    if (chain.snapshot_points.empty() || chain.snapshot_points.back().length > chain.matched_tokens())
      continue;
    const auto [length, snapshot] = chain.snapshot_points.back();
    if (snapshots.set_prefix(snapshot, prefix))
      keep(kSnapshotEntry, prefix, std::ranges::count(chain.saved_points, length) > 0);
    snapshots.release(snapshot);
    chain.snapshot_points.pop_back();
  }
  // Windows are large, so only those at the end of the prompt, and where the request stops, may leave the
  // device.
  const int first_kept = first_in_window(chain.prompt_blocks * block_tokens_ - kLastTurnTokens);
  for (; !chain.windows.empty() && chain.expired < first_in_window(cached); ++chain.expired) {
    const bool is_prompt = chain.expired < chain.prompt_blocks;
    if (is_prompt && chain.expired >= first_kept && most_idle_ > 0)
      keep(kWindowEntry, chain.prefixes[chain.expired]);
    windows.release(chain.windows.front(), is_prompt ? LruPool::kGeneral : LruPool::kDecoded);
    chain.windows.pop_front();
  }
}

int KvCacheManager::publish_end(BlockChain& chain, std::span<const Token> tokens, int cached) {
  auto& [blocks, windows, snapshots] = pools_;
  const int count = cached % block_tokens_;
  if (!kinds_.is_recurrent || most_idle_ == 0 || snapshots.free() == 0 || cached == 0) return -1;
  const Prefix prefix = count > 0 ? next_prefix(chain, tokens, count) : chain.prefixes.back();
  if (count > 0 && blocks.set_prefix(chain.blocks[chain.known()], prefix)) keep(kBlockEntry, prefix);
  if (count > 0 && kinds_.window > 0 &&
      windows.set_prefix(chain.windows[chain.known() - chain.expired], prefix))
    keep(kWindowEntry, prefix);
  if (snapshots.is_on_device(prefix)) return -1;
  const int snapshot = snapshots.allocate();
  snapshots.set_prefix(snapshot, prefix);
  snapshots.mark_unwritten(snapshot);
  keep(kSnapshotEntry, prefix);
  snapshots.release(snapshot);
  return snapshot;
}

void KvCacheManager::retire(BlockChain& chain) {
  // A later request continues from the last full block, whose window may start in a block that has expired.
  for (int index = first_in_window(chain.known() * block_tokens_);
       index < std::min(chain.windows_end(), chain.known()); ++index)
    keep(kWindowEntry, chain.prefixes[index]);
  // A prefix is useless without its start, so the folder must drop its end first.
  for (int index = chain.known() - 1; is_on_disk_ && index >= 0; --index)
    pools_[kBlockEntry].touch(chain.prefixes[index]);
  release(chain);
}

// Blocks are released last to first, so that the end of a prefix is evicted before its start.
void KvCacheManager::release(BlockChain& chain) {
  auto& [blocks, windows, snapshots] = pools_;
  for (; !chain.blocks.empty(); chain.blocks.pop_back()) {
    if (chain.blocks.back() != BlockChain::kOnHost) blocks.release(chain.blocks.back());
  }
  for (const int window : chain.windows) {
    if (window != BlockChain::kOnHost) windows.release(window);
  }
  for (const SnapshotPoint& point : chain.snapshot_points) snapshots.release(point.snapshot);
  chain = {};
  while (blocks.idle() > most_idle_) blocks.evict();
}

}  // namespace forerun
