#include "comm/layout.h"

#include <gtest/gtest.h>

#include "models/shard.h"
#include "support/buffers.h"

namespace forerun {
namespace {

using enum Exchange;
using enum ExpertFormat;

TEST(Layout, TheFirstRuleThatFitsChoosesTheExchange) {
  struct Case {
    char profile;
    int tp, dp, ep;
    bool is_prefill;
    int rows;
    ExpertFormat format;
    std::optional<Exchange> expected;  // nothing for a layout that is refused
  };
  const Case cases[] = {{'F', 8, 1, 1, false, 16, kW8A8, kAllGather},
                        {'F', 2, 8, 16, false, 128, kW8A8, kFused},
                        {'F', 2, 16, 32, true, 8192, kW8A8, kFused},
                        {'F', 2, 16, 32, true, 8193, kW8A8, kAllToAll},
                        {'F', 1, 64, 64, false, 128, kW8A8, kLowLatency},
                        {'F', 1, 64, 64, false, 129, kW8A8, kAllToAll},
                        {'F', 1, 64, 64, true, 16, kW8A8, kAllToAll},
                        {'F', 2, 8, 16, false, 128, kOther, kLowLatency},
                        {'F', 16, 1, 8, false, 128, kW8A8, kAllGather},
                        {'F', 16, 1, 8, false, 129, kW8A8, kAllGather},
                        {'F', 2, 8, 8, true, 64, kW8A8, {}},
                        {'B', 2, 8, 16, false, 128, kW8A8, kLowLatency},
                        {'B', 2, 8, 16, false, 129, kW8A8, kAllToAll},
                        {'B', 8, 1, 8, false, 16, kW8A8, kAllGather},
                        {'B', 8, 1, 8, true, 512, kW4A8, kAllToAll},
                        {'B', 2, 4, 8, false, 16, kW8A8, kAllToAll},
                        {'B', 2, 4, 4, true, 64, kW8A8, {}},
                        {'B', 2, 4, 1, false, 16, kW8A8, {}}};
  for (const Case& own : cases) {
    SCOPED_TRACE(&own - cases);
    const RankLayout layout{own.tp, own.dp, 1, own.ep};
    ASSERT_EQ(can_exchange(layout), own.expected.has_value());
    if (!own.expected) continue;
    EXPECT_EQ(choose_exchange({layout, own.profile == 'F', true, 8, low_latency_capacity(64 * 2, own.tp),
                               own.rows, own.is_prefill, own.format}),
              own.expected);
  }
  EXPECT_EQ(choose_exchange({{2, 8, 1, 16}, true, /*has_fused=*/false, 8, 128, 128, false, kW8A8}),
            kLowLatency);
}

TEST(Layout, TheCapacityIsCappedAfterItIsDividedAmongTheRanksOfAttention) {
  for (const auto& [rows, tp, capacity] :
       {std::array{128, 1, 128}, {75, 4, 76}, {800, 1, 512}, {800, 4, 800}, {4000, 4, 2048}})
    EXPECT_EQ(low_latency_capacity(rows, tp), capacity);
}

TEST(Layout, ASuggestionWorksAndItsShardsCoverTheModelOnce) {
  ModelConfig config{.vocabulary = 1000,
                     .hidden = 64,
                     .inner = 1400,
                     .heads = {12, 4, 8},
                     .layers = {{.has_experts = true}}};
  config.experts = {.routing = {.experts = 10, .top_k = 2}, .inner = 700};
  for (int ranks = 1; ranks <= 24; ++ranks) {
    const RankLayout layout = suggest_layout(ranks, config).value_or(RankLayout{0});
    ASSERT_EQ(layout.ranks(), ranks);
    EXPECT_EQ(find_fault(layout, config), std::nullopt);
    int inner = 0;
    std::vector<int> expert_inner(10);
    for (int rank = 0; rank < ranks; ++rank) {
      const Shard shard(config, layout, rank);
      EXPECT_EQ(shard.kv.first, shard.queries.first / 3);
      if (rank < layout.tp) {
        EXPECT_EQ(std::exchange(inner, inner + shard.inner.count), shard.inner.first);
      }
      for (int i = shard.experts.first; i < shard.experts.first + shard.experts.count; ++i)
        EXPECT_EQ(std::exchange(expert_inner[i], expert_inner[i] + shard.expert_inner.count),
                  shard.expert_inner.first);
    }
    EXPECT_EQ(inner, 1400);
    EXPECT_EQ(expert_inner, std::vector(10, 700));
  }
}

TEST(Layout, AShardHasItsBlocksOfFp8WithTheirScales) {
  struct Blocks : Tensors {
    bool has(const std::string&) const override { return true; }
    RowReader matrix(const std::string&, int, int) override { return {}; }
    Precision format_of(const std::string&, int) const override { return Precision::kFp8; }
    ByteReader byte_rows(const std::string&, int, int cols) override {
      return random_bytes(0, Precision::kFp8, cols);
    }
    std::vector<float> vector(const std::string&, int) override { return {}; }
    std::vector<float> array(const std::string&, const std::vector<std::int64_t>&) override { return {}; }
    std::vector<std::int64_t> integers(const std::string&) override { return {}; }
  } whole;
  const auto row_of = [](Tensors& tensors, const char* name, int rows, int cols, int row) {
    std::pair both{std::vector<std::uint8_t>(cols), Floats(ceil_div(cols, kFp8Inputs))};
    tensors.byte_rows(name, rows, cols)(row, 1, both.first.data(), both.second.data());
    return both;
  };
  const auto own =
      Shard({.inner = 700, .heads = {2, 2, 40}}, {.tp = 2}, 1).cut(whole, [](const std::string&) {});
  EXPECT_EQ(row_of(*own, "mlp.up_proj.weight", 444, 200, 3), row_of(whole, "", 700, 200, 259));
  auto [bytes, scales] = row_of(whole, "", 200, 700, 3);
  bytes.erase(bytes.begin(), bytes.begin() + 256);
  scales.erase(scales.begin(), scales.begin() + 2);
  EXPECT_EQ(row_of(*own, "mlp.down_proj.weight", 200, 444, 3), std::pair(bytes, scales));
  EXPECT_EQ(own->format_of("self_attn.o_proj.weight", 40), Precision::kBf16);  // its cut is within a block
}

}  // namespace
}  // namespace forerun
