#include "schedule/block_cache.h"

#include <algorithm>

namespace forerun {

BlockCache::Key BlockCache::next_key(const BlockChain& chain, std::span<const Token> tokens) {
  Key key{.before = chain.tail};
  std::ranges::copy(tokens.subspan(std::size_t{kBlockTokens} * chain.known, key.tokens.size()),
                    key.tokens.begin());
  return key;
}

BlockChain BlockCache::share(std::span<const Token> tokens) {
  BlockChain chain;
  for (; chain.known < (std::ssize(tokens) - 1) / kBlockTokens; ++chain.known) {
    const auto found = by_key_.find(next_key(chain, tokens));
    if (found == by_key_.end()) break;
    Content& content = contents_.at(found->second);
    if (content.users++ == 0) idle_.erase(content.idle);
    chain.blocks.push_back(found->second);
    chain.tail = content.name;
  }
  return chain;
}

void BlockCache::extend(BlockChain& chain) {
  if (pool_.free() == 0) forget_oldest();
  chain.blocks.push_back(pool_.take());
}

// Where another request was first with the same text, the chain's own block stays private.
void BlockCache::publish(BlockChain& chain, std::span<const Token> tokens, int cached) {
  for (; most_idle_ > 0 && chain.known < cached / kBlockTokens; ++chain.known) {
    const auto [entry, is_new] = by_key_.emplace(next_key(chain, tokens), chain.blocks[chain.known]);
    if (is_new) contents_.emplace(entry->second, Content{entry->first, ++last_name_, 1, {}});
    chain.tail = contents_.at(entry->second).name;
  }
}

// The end of a text goes first, since it is of no use without the start.
void BlockCache::release(BlockChain& chain) {
  for (; !chain.blocks.empty(); chain.blocks.pop_back()) {
    const auto content = contents_.find(chain.blocks.back());
    if (content == contents_.end()) {
      pool_.give_back(chain.blocks.back());
    } else if (--content->second.users == 0) {
      content->second.idle = idle_.insert(idle_.end(), content->first);
    }
  }
  chain = {};
  while (std::ssize(idle_) > most_idle_) forget_oldest();
}

void BlockCache::forget_oldest() {
  const int block = idle_.front();
  idle_.pop_front();
  by_key_.erase(contents_.extract(block).mapped().key);
  pool_.give_back(block);
}

}  // namespace forerun
