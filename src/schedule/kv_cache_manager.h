#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "schedule/lru_pool.h"
#include "schedule/plan.h"

namespace forerun {

// The blocks of one request.
struct BlockChain {
  std::string salt;  // the Job's
  std::vector<int> blocks;
  int known = 0;          // so many first ones the cache has been told of, or has given
  std::int64_t tail = 0;  // names the text of those

  // The blocks of expiring layers, for those of `blocks` from `expired` on.
  std::deque<int> windows;
  int expired = 0;
  int of_prompt = 0;  // so many first blocks hold the text that it was shared for

  int matched = 0;                             // blocks that the cache had the KV of, if perhaps not all else
  std::vector<SnapshotPoint> snapshot_points;  // that are still to come, the first last

  int size() const { return static_cast<int>(blocks.size()); }
  int windows_end() const { return expired + static_cast<int>(windows.size()); }
};

// Hands out KV blocks, and remembers what the full ones hold, so that requests which start alike share them.
// A block that nobody uses counts as free, and keeps its contents until it is the oldest such and is needed.
// A request can start from a block only if the window before it, and the recurrent state after it, are there
// too.
class KvCacheManager {
 public:
  // With a `most_idle` of 0, nothing is shared.
  KvCacheManager(int capacity, int most_idle, CacheKinds kinds = {}, int window_blocks = 0, int snapshots = 0)
      : pool_(capacity),
        most_idle_(most_idle),
        kinds_(kinds),
        windows_(window_blocks),
        snapshots_(snapshots) {}

  int free() const { return pool_.free() + static_cast<int>(idle_.size()); }

  // The blocks that hold the start of `tokens`, but never the last token. The chain uses them until released.
  BlockChain share(std::span<const Token> tokens, const std::string& salt = "");
  void extend(BlockChain& chain);
  // Adds a window block if the chain has fewer than `blocks`, and says whether it did.
  bool extend_windows(BlockChain& chain, int blocks);
  // For a chain that has just been shared, with `length` tokens and a TokenizedRequest::history: returns the
  // snapshot that its recurrent state starts from, or -1, and chooses its marks. That one may be written
  // again from the same round on.
  int plan_snapshots(BlockChain& chain, int length, int history);
  // The chain's KV is final for `cached` tokens, and `tokens` has at least one more.
  void publish(BlockChain& chain, std::span<const Token> tokens, int cached);
  void release(BlockChain& chain);

 private:
  // An EAGLE's entry for a token depends on the next one, so that counts too.
  struct Key {
    std::int64_t before;
    std::array<Token, kBlockTokens + 1> tokens;
    std::string salt;  // of a first block; the others are reached only through it

    auto operator<=>(const Key&) const = default;
  };
  struct Content {
    Key key;
    std::int64_t name;  // never given twice, so what followed a forgotten block cannot be reached
    int users;
    std::list<int>::iterator idle;
  };

  static Key next_key(const BlockChain& chain, std::span<const Token> tokens);
  int first_in_window(int cached) const { return greater(cached - kinds_.window, 0) / kBlockTokens; }
  int usable(const std::vector<std::int64_t>& names) const;
  void forget_oldest();

  BlockPool pool_;
  int most_idle_;
  CacheKinds kinds_;
  LruPool windows_;
  LruPool snapshots_;
  std::map<Key, int> by_key_;
  std::unordered_map<int, Content> contents_;  // by block
  std::list<int> idle_;                        // oldest first
  std::int64_t last_name_ = 0;
};

}  // namespace forerun
