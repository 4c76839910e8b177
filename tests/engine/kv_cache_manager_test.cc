#include "schedule/kv_cache_manager.h"

#include <gtest/gtest.h>

#include <numeric>

namespace forerun {
namespace {

// Tokens that fill `blocks` blocks, plus one.
std::vector<Token> text_of(int blocks, Token first) {
  std::vector<Token> tokens(blocks * kBlockTokens + 1);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

Limits limits_of(int blocks, int idle, int snapshots = 0) {
  return {.max_batch = 1,
          .max_length = blocks * kBlockTokens,
          .blocks = blocks,
          .idle_blocks = idle,
          .snapshots = snapshots};
}

// Simulates a prefill of `tokens`, and returns the number of blocks that hit the prefix cache.
int read_through(KvCacheManager& cache, const std::vector<Token>& tokens) {
  BlockChain chain = cache.match_prefix(tokens);
  const int shared = chain.size();
  while (chain.size() * kBlockTokens < std::ssize(tokens)) cache.extend(chain);
  cache.publish(chain, tokens, static_cast<int>(tokens.size()) - 1);
  cache.release(chain);
  return shared;
}

TEST(KvCacheManager, SharesABlockIfAllUpToTheTokenAfterItIsTheSame) {
  KvCacheManager cache(limits_of(40, 40));
  EXPECT_EQ(read_through(cache, text_of(3, 0)), 0);
  EXPECT_EQ(read_through(cache, text_of(5, 0)), 3);
  for (const auto& [changed, shared] : {std::pair{33, 2}, {32, 1}, {0, 0}}) {
    std::vector<Token> tokens = text_of(3, 0);
    tokens[changed] = -1;
    EXPECT_EQ(read_through(cache, tokens), shared) << changed;
  }
  std::vector<Token> whole_blocks = text_of(2, 0);
  whole_blocks.pop_back();
  EXPECT_EQ(read_through(cache, whole_blocks), 1);
  EXPECT_EQ(cache.free(), 40);
}

TEST(KvCacheManager, ForgetsTheEndOfTheOldestTextFirst) {
  KvCacheManager cache(limits_of(9, 9));
  read_through(cache, text_of(3, 100));
  read_through(cache, text_of(3, 200));
  read_through(cache, text_of(3, 100));
  read_through(cache, text_of(3, 300));
  EXPECT_EQ(cache.match_prefix(text_of(3, 100)).size(), 3);
  EXPECT_EQ(cache.match_prefix(text_of(3, 200)).size(), 2);
  EXPECT_EQ(cache.free(), 4);
}

TEST(KvCacheManager, KeepsNoMoreIdleBlocksThanItMay) {
  for (const int most : {0, 2}) {
    KvCacheManager cache(limits_of(40, most));
    read_through(cache, text_of(5, 0));
    EXPECT_EQ(read_through(cache, text_of(5, 0)), most);
  }
}

TEST(KvCacheManager, ATailServesOneRequestWithTheSameTokensAndSalt) {
  KvCacheManager cache(limits_of(9, 9, 4), {.is_recurrent = true});
  const std::vector<Token> text = text_of(2, 0);
  for (const int cached : {5, 21}) {
    BlockChain ended = cache.match_prefix({}, "a");
    while (ended.size() * kBlockTokens <= cached) cache.extend(ended);
    cache.publish(ended, text, cached);
    const int snapshot = cache.publish_end(ended, text, cached);
    cache.release(ended);

    const auto matched = [&](std::span<const Token> tokens, const std::string& salt) {
      BlockChain chain = cache.match_prefix(tokens, salt);
      const int count = chain.matched_tokens();
      cache.release(chain);
      return count;
    };
    std::vector<Token> changed = text;
    changed[cached] = 99;
    EXPECT_EQ(matched(changed, "a"), 0);
    EXPECT_EQ(matched(text, "b"), 0);
    EXPECT_EQ(matched(std::span(text).first(cached), "a"), 0);
    EXPECT_EQ(matched(std::span(text).first(cached + 1), "a"), cached);

    BlockChain next = cache.match_prefix(std::span(text).first(cached + 3), "a");
    EXPECT_EQ(cache.start_prefill(next, cached + 3, 0), snapshot);
    EXPECT_EQ(matched(text, "a"), 0);
    cache.release(next);
  }
  EXPECT_EQ(cache.free(), 9);
}

TEST(KvCacheManager, RestoresOnlyWhatIsCheaperToCopyThanToPrefill) {
  for (const auto& [blocks, expected] : {std::pair{2, 0}, {3, 3}}) {
    Limits limits = limits_of(4, 4, 1);
    limits.tiers = {.slots = {20, 0, 4}, .restore_costs = {2, 0, 30}};
    KvCacheManager cache(limits, {.is_recurrent = true});
    const auto leave = [&](const std::vector<Token>& text) {
      BlockChain chain = cache.match_prefix({});
      while (chain.size() * kBlockTokens < std::ssize(text)) cache.extend(chain);
      cache.publish(chain, text, static_cast<int>(text.size()) - 1);
      cache.publish_end(chain, text, static_cast<int>(text.size()) - 1);
      cache.retire(chain);
      cache.take_transfers(0, 0);
    };
    const auto matched = [&] {
      BlockChain chain = cache.match_prefix(text_of(blocks, 0));
      const int count = chain.size();
      cache.release(chain);
      return count;
    };
    leave(text_of(blocks, 0));
    EXPECT_EQ(matched(), blocks);
    leave(text_of(3, 100));  // which pushes the first text to the host
    EXPECT_EQ(matched(), expected);
  }
}

// After 60 tokens, the first block has left a window of 40. The window after 48 tokens still has it.
TEST(KvCacheManager, TheHostGetsTheWholeWindowOfTheLastFullBlock) {
  Limits limits = limits_of(4, 4);
  limits.tiers.slots = {20, 20, 0};
  KvCacheManager cache(limits, {.window = 40});
  for (const Token first : {0, 100}) {
    BlockChain chain = cache.match_prefix({});
    for (int blocks = 1; blocks <= 4; ++blocks) {
      cache.extend(chain);
      cache.extend_windows(chain, blocks);
    }
    cache.publish(chain, text_of(4, first), 60);
    cache.retire(chain);
  }
  EXPECT_EQ(cache.match_prefix(text_of(4, 0)).windows, std::deque<int>(3, BlockChain::kOnHost));
}

TEST(KvCacheManager, ALongAnswerLeavesTheWindowsAtItsOwnEndAndAtItsPrompts) {
  constexpr int kPrompt = 30;
  constexpr int kWhole = 3000;  // about ten times what the pool of windows holds
  KvCacheManager cache(limits_of(4000, 4000), {.window = 3 * kBlockTokens});
  const std::vector<Token> text = text_of(kWhole, 0);
  BlockChain chain = cache.match_prefix(text_of(kPrompt, 0));
  for (int blocks = 1; blocks <= kWhole; ++blocks) {
    cache.extend(chain);
    cache.extend_windows(chain, blocks);
    cache.publish(chain, text, blocks * kBlockTokens);
  }
  cache.release(chain);
  for (const int blocks : {kPrompt - 1, kPrompt, kWhole - 1, kWhole})
    EXPECT_EQ(cache.match_prefix(text_of(blocks, 0)).size(), blocks);
}

}  // namespace
}  // namespace forerun
