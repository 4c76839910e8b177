#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "schedule/lru_pool.h"
#include "schedule/plan.h"

namespace forerun {

// One request's block table, with its position in the prefix cache.
struct BlockChain {
  std::string salt;               // the request's cache_salt
  std::vector<PromptTile> tiles;  // of the request's images
  std::vector<int> blocks;
  int known = 0;                 // leading blocks that were matched in, or published to, the cache
  std::int64_t last_prefix = 0;  // the prefix id of those blocks

  // The sliding-window layers' blocks. windows[i] covers the same tokens as blocks[expired + i].
  std::deque<int> windows;
  int expired = 0;
  int prompt_blocks = 0;  // leading blocks that hold the prompt

  // Leading blocks whose full-attention KV was cached, even if their window or recurrent state was not.
  int matched = 0;
  std::vector<SnapshotPoint> snapshot_points;  // still to be reached, in descending order

  // Until start_prefill(): the matched tail, which is then the last block, and its number of tokens.
  std::int64_t tail_prefix = 0;
  int tail_tokens = 0;

  int size() const { return static_cast<int>(blocks.size()); }
  int matched_tokens() const { return known * kBlockTokens + tail_tokens; }
  int windows_end() const { return expired + static_cast<int>(windows.size()); }
};

// Allocates paged KV blocks, and keeps the prefix cache, through which requests with a common prefix share
// full blocks. An unused block counts as free, but keeps its contents until LRU eviction. A prefix is
// reusable only if its last sliding window and its recurrent snapshot are cached too.
//
// A recurrent state cannot be rewound to a block's end. So a finished request leaves its last, partial block
// in the cache with its state: a *tail*. The first request that continues from a tail takes it and fills it
// up.
class KvCacheManager {
 public:
  // `most_idle` caps the unused blocks that stay cached. 0 turns the prefix cache off.
  KvCacheManager(int capacity, int most_idle, CacheKinds kinds = {}, int window_blocks = 0, int snapshots = 0)
      : blocks_(capacity),
        most_idle_(most_idle),
        kinds_(kinds),
        windows_(window_blocks),
        snapshots_(snapshots) {}

  int free() const { return blocks_.free(); }

  // Takes references to the longest reusable prefix of `tokens`, which never includes the last token.
  BlockChain match_prefix(std::span<const Token> tokens, const std::string& salt = "",
                          std::vector<PromptTile> tiles = {});
  void extend(BlockChain& chain);
  // Adds a window block if the chain's windows end before block `blocks`. Returns whether it did.
  bool extend_windows(BlockChain& chain, int blocks);
  // For a chain fresh from match_prefix(): takes its tail out of the cache, chooses where prefill saves
  // recurrent snapshots, and returns the snapshot to start from, or -1. That snapshot may be overwritten from
  // the same round on. `length` counts the request's tokens, and `history` is as in TokenizedRequest.
  int start_prefill(BlockChain& chain, int length, int history);
  // Adds the chain's full blocks to the prefix cache, and releases window blocks that have slid out. The KV
  // of `cached` tokens must be final, and `tokens` must have at least one more.
  void publish(BlockChain& chain, std::span<const Token> tokens, int cached);
  // After publish(), for a request that has ended: returns the snapshot that must get its recurrent state, or
  // -1.
  int publish_end(BlockChain& chain, std::span<const Token> tokens, int cached);
  void release(BlockChain& chain);

 private:
  // A block's key includes the token after the block, since EAGLE's KV for a token depends on the next one.
  struct Key {
    std::int64_t before;
    std::array<Token, kBlockTokens + 1> tokens;  // a tail's are padded with -1
    std::string salt;               // only in a first block; later ones inherit it through `before`
    std::vector<PromptTile> tiles;  // those that overlap `tokens`, since all placeholders have one id

    auto operator<=>(const Key&) const = default;
  };

  static Key next_key(const BlockChain& chain, std::span<const Token> tokens, int count = kBlockTokens);
  std::int64_t add_prefix(const Key& key);
  void match_tail(BlockChain& chain, std::span<const Token> tokens);
  int first_in_window(int cached) const { return greater(cached - kinds_.window, 0) / kBlockTokens; }
  int usable(const std::vector<std::int64_t>& prefixes) const;
  void forget(std::int64_t prefix) { prefix_of_.erase(key_of_.extract(prefix).mapped()); }
  void evict_lru() { forget(blocks_.evict()); }

  LruPool blocks_;
  int most_idle_;
  CacheKinds kinds_;
  LruPool windows_;
  LruPool snapshots_;
  // A prefix id stands for the tokens up to a cached block's end. Ids are never reused, so the successors of
  // an evicted block become unreachable.
  std::map<Key, std::int64_t> prefix_of_;
  std::unordered_map<std::int64_t, Key> key_of_;
  std::int64_t last_prefix_ = 0;
};

}  // namespace forerun
