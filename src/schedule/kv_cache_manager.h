#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "schedule/plan.h"
#include "schedule/tiered_pool.h"

namespace forerun {

// One request's block table, with its position in the prefix cache.
struct BlockChain {
  static constexpr int kOnHost = -1;  // in `blocks` and `windows`, until KvCacheManager::restore()

  std::string salt;               // the request's cache_salt
  std::vector<PromptTile> tiles;  // of the request's images
  int block_tokens = kBlockTokens;
  std::vector<int> blocks;
  std::vector<Prefix> prefixes;  // of the leading blocks that were matched in, or published to, the cache

  // The sliding-window layers' blocks. windows[i] covers the same tokens as blocks[expired + i].
  std::deque<int> windows;
  int expired = 0;
  int prompt_blocks = 0;  // leading blocks that hold the prompt

  // Leading blocks whose full-attention KV was cached, even if their window or recurrent state was not.
  int matched = 0;
  std::vector<SnapshotPoint> snapshot_points;  // still to be reached, in descending order
  std::vector<int> saved_points;               // the lengths of those that are worth a file

  // Until start_prefill(): the matched tail, which is then the last block, and its number of tokens.
  Prefix tail_prefix{};
  int tail_tokens = 0;

  int size() const { return static_cast<int>(blocks.size()); }
  int known() const { return static_cast<int>(prefixes.size()); }
  int on_device() const { return size() - static_cast<int>(std::ranges::count(blocks, kOnHost)); }
  int matched_tokens() const { return known() * block_tokens + tail_tokens; }
  int windows_end() const { return expired + static_cast<int>(windows.size()); }
  // Of all matched tokens, of which there must be some.
  const Prefix& end_prefix() const { return tail_tokens > 0 ? tail_prefix : prefixes.back(); }
};

// Allocates paged KV blocks, and keeps the prefix cache, through which requests with a common prefix share
// full blocks. An unused block counts as free, but keeps its contents until LRU eviction, and may then live
// on in host memory or on disk. A prefix is reusable only if its last sliding window and its recurrent
// snapshot are cached too.
//
// A recurrent state cannot be rewound to a block's end. So a finished or preempted request leaves its last,
// partial block in the cache with its state: a *tail*. The first request that continues from a tail takes it
// and fills it up.
class KvCacheManager {
 public:
  KvCacheManager(const Limits& limits, CacheKinds kinds = {}, DiskProbe is_on_disk = {});

  int free() const { return pools_[kBlockEntry].free(); }

  // Finds the longest reusable prefix of `tokens` on the device and in host memory, which never includes the
  // last token. It leaves out the host if a restore would cost more than the prefill that it saves. It takes
  // references to the part on the device.
  BlockChain match_prefix(std::span<const Token> tokens, const std::string& salt = "",
                          std::vector<PromptTile> tiles = {});
  // Brings the rest of a fresh match to the device. That takes chain.size() - chain.on_device() free blocks.
  void restore(BlockChain& chain);
  void extend(BlockChain& chain) { chain.blocks.push_back(pools_[kBlockEntry].allocate()); }
  // Adds a window block if the chain's windows end before block `blocks`. Returns whether it did.
  bool extend_windows(BlockChain& chain, int blocks);
  // For a chain fresh from restore(): takes its tail out of the cache, chooses where prefill saves
  // recurrent snapshots, and returns the snapshot to start from, or -1. That snapshot may be overwritten from
  // the same round on. `length` counts the request's tokens, and `history` is as in TokenizedRequest.
  int start_prefill(BlockChain& chain, int length, int history);
  // Adds the chain's full blocks to the prefix cache, and releases window blocks that have slid out. The KV
  // of `cached` tokens must be final, and `tokens` must have at least one more.
  void publish(BlockChain& chain, std::span<const Token> tokens, int cached);
  // After publish(), for a request that stops running: returns the snapshot that must get its recurrent
  // state, or -1.
  int publish_end(BlockChain& chain, std::span<const Token> tokens, int cached);
  void retire(BlockChain& chain);  // release(), for a request that has run
  void release(BlockChain& chain);

  // Starts to load what the disk adds to match_prefix(). Returns a count for has_loaded().
  std::int64_t load_prefix(std::span<const Token> tokens, const std::string& salt,
                           std::vector<PromptTile> tiles);
  bool has_loaded(std::int64_t count) const { return finished_loads_ >= count; }
  void finish(const DiskJob& job);  // loads must finish in their order
  bool has_unsaved() const { return std::ranges::any_of(pools_, &TieredPool::has_unsaved); }
  // Returns the pending moves, which must run first in the next round. It also spills early, to make room for
  // about twice `rows` and `prompts`.
  Transfers take_transfers(int rows, int prompts);

 private:
  // Sets the chain's prefixes and tail, for a cache that has(kind, prefix).
  BlockChain find_prefix(std::span<const Token> tokens, const std::string& salt,
                         std::vector<PromptTile> tiles, auto has) const;
  // Calls visit(kind, prefix) for each entry that a request needs to continue from a fresh match.
  void for_each_entry(const BlockChain& chain, auto visit) const;
  int first_in_window(int cached) const { return greater(cached - kinds_.window, 0) / block_tokens_; }
  void keep(EntryKind kind, const Prefix& prefix, bool is_worth_a_file = true);

  int block_tokens_;
  int most_idle_;
  CacheKinds kinds_;
  ByKind<double> restore_costs_;
  ByKind<TieredPool> pools_;
  DiskProbe is_on_disk_;
  std::vector<DiskJob> new_loads_;  // of all kinds, in the order that has_loaded() counts
  std::int64_t started_loads_ = 0;
  std::int64_t finished_loads_ = 0;
};

}  // namespace forerun
