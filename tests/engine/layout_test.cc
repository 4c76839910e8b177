#include "comm/layout.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "backend/reference/reference_backend.h"
#include "models/layouts.h"
#include "models/registry.h"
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

// Counts how often each row of each matrix is read.
class CountingTensors final : public TensorsView {
 public:
  using TensorsView::TensorsView;

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    MatrixSource source = stored_.matrix(name, shape);
    std::vector<int>& counts = reads[name];
    counts.resize(source.rows);
    source.values = [&counts, read = source.values](int first, int count, Bf16* out) {
      for (int row = first; row < first + count; ++row) ++counts[row];
      read(first, count, out);
    };
    return source;
  }

  std::map<std::string, std::vector<int>> reads;  // by row
};

TEST(Layout, ASuggestionWorksAndItsShardsCoverTheModelOnce) {
  const DecoderSpec spec = read_decoder_spec(Json::parse(R"({"model_type": "qwen3_moe", "vocab_size": 1000,
      "hidden_size": 8, "intermediate_size": 1400, "num_hidden_layers": 2, "mlp_only_layers": [0],
      "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 8, "num_experts": 10,
      "num_experts_per_tok": 2, "moe_intermediate_size": 300})"),
                                             "config.json");
  const std::unique_ptr<Backend> backend = make_reference_backend();
  const std::unique_ptr<Tensors> random = make_random_tensors(1, true);
  for (int ranks = 1; ranks <= 24; ++ranks) {
    const RankLayout layout = suggest_layout(ranks, spec).value_or(RankLayout{0});
    ASSERT_EQ(layout.ranks(), ranks);
    EXPECT_EQ(find_layout_error(layout, spec), std::nullopt);
    CountingTensors tensors(*random);
    for (int rank = 0; rank < ranks; ++rank) {
      LayerStack stack({.layout = layout, .rank = rank});
      const Builder b(stack);
      const DecoderLayers layers = spec.make_layers(b);
      EXPECT_EQ(b.split_kv_heads(4).first, b.split_heads(12).first / 3);
      stack.load(*backend, tensors, {});
    }
    // Each row is read once by every tensor-parallel group, and each expert's row by one rank.
    EXPECT_EQ(tensors.reads["model.layers.0.mlp.up_proj.weight"], std::vector(1400, ranks / layout.tp));
    EXPECT_EQ(tensors.reads["model.layers.0.self_attn.q_proj.weight"], std::vector(96, ranks / layout.tp));
    EXPECT_EQ(tensors.reads["model.layers.1.mlp.experts.gate_up_proj"], std::vector(10 * 600, 1));
  }
}

TEST(Layout, AShardHasItsBlocksOfFp8WithTheirScales) {
  const auto whole = [](int rows, int cols) {
    return MatrixSource{.rows = rows,
                        .cols = cols,
                        .byte_format = Precision::kFp8,
                        .bytes = random_bytes(0, Precision::kFp8, cols)};
  };
  const auto row_of = [](const MatrixSource& matrix, int row) {
    std::pair both{std::vector<std::uint8_t>(matrix.cols), Floats(ceil_div(matrix.cols, kFp8Inputs))};
    matrix.bytes(row, 1, both.first.data(), both.second.data());
    return both;
  };
  const Notify quiet = [](const std::string&) {};
  const Slice own = split_evenly(700, 1, 2);
  EXPECT_EQ(row_of(slice_rows(whole(700, 200), own), 3), row_of(whole(700, 200), 259));
  auto [bytes, scales] = row_of(whole(200, 700), 3);
  bytes.erase(bytes.begin(), bytes.begin() + 256);
  scales.erase(scales.begin(), scales.begin() + 2);
  EXPECT_EQ(row_of(slice_cols(whole(200, 700), own, quiet), 3), std::pair(bytes, scales));
  EXPECT_EQ(slice_cols(whole(200, 80), {40, 40, 80}, quiet).byte_format,
            Precision::kBf16);  // the shard cuts an FP8 block
}

TEST(Layout, StagesAreBalancedByWeightsAndKeepLayersThatShareKeysTogether) {
  ModelInfo model;
  model.vocabulary = 10, model.hidden = 1, model.tied_head = true;
  for (int i = 0; i < 7; ++i) model.layers.push_back({10, i});
  EXPECT_EQ(stage_edges(model, 2), (std::vector{0, 4, 7}));
  EXPECT_EQ(stage_edges(model, 7), (std::vector{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_TRUE(stage_edges(model, 8).empty());
  model.layers[0].parameters = 60;
  EXPECT_EQ(stage_edges(model, 2), (std::vector{0, 1, 7}));
  model.layers[2].reads_from = 0;
  EXPECT_EQ(stage_edges(model, 2), (std::vector{0, 3, 7}));
  EXPECT_TRUE(stage_edges(model, 6).empty());
}

}  // namespace
}  // namespace forerun
