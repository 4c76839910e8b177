#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "schedule/block_pool.h"
#include "step/sequences.h"

namespace forerun {

// The blocks of one request.
struct BlockChain {
  std::vector<int> blocks;
  int known = 0;          // so many first ones the cache has been told of, or has given
  std::int64_t tail = 0;  // names the text of those

  int size() const { return static_cast<int>(blocks.size()); }
};

// Hands out KV blocks, and remembers what the full ones hold, so that requests which start alike share them.
// A block that nobody uses counts as free, and keeps its contents until it is the oldest such and is needed.
class BlockCache {
 public:
  // With a `most_idle` of 0, nothing is shared.
  BlockCache(int capacity, int most_idle) : pool_(capacity), most_idle_(most_idle) {}

  int free() const { return pool_.free() + static_cast<int>(idle_.size()); }

  // The blocks that hold the start of `tokens`, but never the last token. The chain uses them until released.
  BlockChain share(std::span<const Token> tokens);
  void extend(BlockChain& chain);
  // The chain's KV is final for `cached` tokens, and `tokens` has at least one more.
  void publish(BlockChain& chain, std::span<const Token> tokens, int cached);
  void release(BlockChain& chain);

 private:
  // An EAGLE's entry for a token depends on the next one, so that counts too.
  struct Key {
    std::int64_t before;
    std::array<Token, kBlockTokens + 1> tokens;

    auto operator<=>(const Key&) const = default;
  };
  struct Content {
    Key key;
    std::int64_t name;  // never given twice, so what followed a forgotten block cannot be reached
    int users;
    std::list<int>::iterator idle;
  };

  static Key next_key(const BlockChain& chain, std::span<const Token> tokens);
  void forget_oldest();

  BlockPool pool_;
  int most_idle_;
  std::map<Key, int> by_key_;
  std::unordered_map<int, Content> contents_;  // by block
  std::list<int> idle_;                        // oldest first
  std::int64_t last_name_ = 0;
};

}  // namespace forerun
