#include "backend/cpu/coded_arithmetic.h"
#include "backend/cpu/dispatch.h"
#include "backend/cpu/matmul_runner.h"
#include "backend/expert_cache.h"
#include "backend/linear_cases.h"
#include "support/backends.h"

namespace forerun {
namespace {

// One output of a part, from the steps that the GPU's kernel takes.
float plain_sum(const cpu::Kernels& kernels, const cpu::CodeWords& layout, const cpu::Pair* column,
                Floats in) {
  in.resize(round_up<std::size_t>(in.size(), cpu::kGroupSize));
  float sum = 0;
  for (int first = 0; first < std::ssize(in); first += cpu::kHalfInputs) {
    float values[cpu::kHalfInputs];
    std::copy_n(&in[first], cpu::kHalfInputs, values);
    const cpu::RoundedHalf rounded(values, kernels.bounds_pairs);
    const int block_inputs = layout.block_groups * cpu::kGroupSize;
    const cpu::CodeBlock block{layout, column + first / block_inputs * layout.block_words * kernels.lanes,
                               kernels.lanes};
    cpu::Pair fours[cpu::kFours];
    block.read_codes(first % block_inputs / cpu::kGroupSize, fours);
    const auto codes = __builtin_bit_cast(std::array<std::uint8_t, cpu::kGroupSize>, fours);
    const auto bytes = __builtin_bit_cast(std::array<std::int8_t, cpu::kHalfInputs>, rounded.fours);
    const auto span_at = [&](int start) {
      int products = 0;
      for (int i = start; i < start + layout.span; ++i)
        products += bytes[i] * (codes[first % cpu::kGroupSize + i] - std::max(layout.zero, 0));
      const int total = layout.span == 32 ? rounded.sums[0] + rounded.sums[1] : rounded.sums[start / 16];
      return cpu::SpanProduct{static_cast<float>(products),
                              block.scale((first % block_inputs + start) / layout.span),
                              static_cast<float>(total) * rounded.scale};
    };
    sum = layout.span == 32 ? cpu::add_half(sum, {span_at(0)}, rounded.scale, layout.zero < 0)
                            : cpu::add_half(sum, {span_at(0), span_at(16)}, rounded.scale, layout.zero < 0);
  }
  return sum;
}

// The integer layers of kLayers, with and without a gate. Their inputs are whole spans.
std::vector<Linear> integer_layers() {
  std::vector<Linear> layers;
  for (Linear layer : kLayers) {
    if (layer.precision == Precision::kBf16 || layer.precision == Precision::kFp8) continue;
    layer.inputs = round_up(std::min(layer.inputs, 2112), kLeastSpan);
    layer.cols += 45;  // so that the bytes are not mostly padding
    layers.push_back(layer);
  }
  for (const Gate gate : {kGeluGate, Gate{.linear = 1.7F, .limit = 0.5F, .offset = 1}})
    layers.push_back({70, 352, true, true, Write::kStore, Precision::kCodes, true, kMxfp4, gate});
  return layers;
}

TEST(CodedArithmetic, GivesTheBitsOfEachInstructionSet) {
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    if (!kernels->has_fma) continue;
    ThreadPool pool(1);
    cpu::MatmulRunner runner(*kernels, pool);
    const std::unique_ptr<Backend> host = make_reference_backend();
    const DType type = kernels->bf16_activations ? DType::kBf16 : DType::kF32;
    for (const Linear& layer : integer_layers()) {
      const Rows weights = layer.values();
      const WeightSource source = as_codes(layer.source_of(weights));
      const cpu::Panels panels(source, *kernels, pool);
      const Rows in = random_rows(5, 2, layer.inputs, 3);
      Arena arena(*host);
      const Matrix out = arena.matrix(layer.gated ? type : DType::kF32, 2, layer.cols);
      runner.multiply({upload_rows(*host, arena, type, in), panels, out});
      const Floats actual = download_rows(*host, out)[1];
      const cpu::MatmulTask task = panels.task(0, {}, {}, Write::kStore);
      for (int col = 0; col < layer.cols; col += 7) {
        const auto sum = [&](int part) {
          const int first = col / kernels->panel_cols * (task.pairs + task.up.pairs) + part * task.pairs;
          const cpu::Pair* column = panels.words_of(0, col % kernels->panel_cols / kernels->lanes) +
                                    first * kernels->lanes + col % kernels->lanes;
          return plain_sum(*kernels, part == 0 ? task.codes : task.up.codes, column, in[1]) +
                 (layer.biased ? source.bias[part * layer.cols + col] : 0);
        };
        float expected = layer.gated ? cpu::gated_as_cpu(layer.gate, sum(0), sum(1)) : sum(0);
        if (out.type == DType::kBf16) expected = to_float(cpu::to_normal_bf16(expected));
        ASSERT_EQ(actual[col], expected) << kernels->name << ", " << layer.inputs << " x " << layer.cols;
      }
    }
  }
}

TEST(AsCodes, KeepsTheValuesOfEveryIntegerFormat) {
  const std::unique_ptr<Backend> reference = make_reference_backend();
  for (const Linear& layer : integer_layers()) {
    const Rows weights = layer.values();
    const WeightSource source = as_codes(layer.source_of(weights));
    ASSERT_EQ(source.precision, Precision::kCodes);
    // W8A8 also rounds its inputs, and its scales are no bf16.
    EXPECT_LE(relative_error(layer.multiply(*reference, *reference->pack(source), 2),
                             layer.multiply(*reference, *layer.pack(*reference), 2)),
              layer.precision == Precision::kW8A8 ? 0.02F : layer.tolerance(*reference));
  }
}

TEST(ExpertCache, AdmitsAnExpertOnlyOnceItIsClearlyUsedMore) {
  ExpertCache cache(4);
  const auto use = [&](int expert, int times) {
    for (int i = 0; i < times; ++i) cache.count_use(expert);
  };
  use(2, 30), use(1, 20);
  cache.resize(2);
  EXPECT_EQ((std::array{cache.slot_of(0), cache.slot_of(1), cache.slot_of(2)}), (std::array{-1, 1, 0}));
  use(3, 30);
  EXPECT_FALSE(cache.swap());
  use(3, 10);
  EXPECT_TRUE(cache.swap());
  EXPECT_EQ((std::array{cache.slot_of(1), cache.slot_of(3)}), (std::array{-1, 1}));
  EXPECT_FALSE(cache.swap());

  for (int round = 0; round < 3000; ++round) cache.end_round();
  use(0, 10);
  EXPECT_TRUE(cache.swap()) << "old uses are forgotten";
}

class HostWeightsTest : public OnEachBackend {
 protected:
  static constexpr int kGroups = 37;

  // Most groups have no rows, and one has `most`.
  static std::vector<int> starts_with(int most) {
    std::vector<int> starts(kGroups + 1);
    for (int group = 0; group < kGroups; ++group)
      starts[group + 1] = starts[group] + (group == 35 ? most : group % 3 == 1 ? group % 7 : 0);
    return starts;
  }

  std::unique_ptr<Weight> pack(const Linear& layer, Placement placement, int groups = kGroups) {
    Linear stacked = layer;
    stacked.cols *= groups;
    const Rows weights = layer.codes.bits > 0 ? Rows() : stacked.values();
    WeightSource source = stacked.source_of(weights);
    source.outputs /= groups;
    source.groups = groups;
    source.placement = placement;
    return backend().pack(source);
  }

  Rows multiply(const Linear& layer, const Weight& weight, const std::vector<int>& starts,
                bool as_graph = false) {
    Arena arena(backend());
    const int rows = starts.back() + 2;
    const MatmulOp op{
        upload_rows(backend(), arena, DType::kBf16, random_rows(5, rows, layer.inputs, 3)),
        weight,
        upload_rows(backend(), arena, layer.output_type(backend()), random_rows(4, rows, layer.cols)),
        layer.write,
        {arena.copy_of(starts)}};
    const auto enqueue = [&] { backend().enqueue(op); };
    const Graph graph = as_graph ? backend().capture(enqueue) : enqueue;
    graph();
    return download_rows(backend(), op.out);
  }
};

TEST_P(HostWeightsTest, AnExpertHasTheSameBitsOnTheCpuStreamedCachedAndResident) {
  const std::vector<int> starts = starts_with(200);  // enough rows to be streamed, unless in a graph
  HostWeights& host = *backend().host_weights();
  for (const Linear& layer : integer_layers()) {
    SCOPED_TRACE(testing::Message() << layer.inputs << " x " << layer.cols << ", " << layer.codes.bits
                                    << " bits");
    const std::unique_ptr<Weight> weight = pack(layer, Placement::kHost);
    const HostWeights::CacheCounts before = host.cache_counts();
    const Rows on_cpu = multiply(layer, *weight, starts, true);
    const std::uint64_t uses = host.cache_counts().uses;
    ASSERT_GT(uses, before.uses);
    ASSERT_EQ(multiply(layer, *weight, starts), on_cpu);
    ASSERT_EQ(host.cache_counts().uses, uses) << "it was not streamed";
    host.resize_cache(weight->bytes / 4);
    ASSERT_EQ(multiply(layer, *weight, starts, true), on_cpu);
    ASSERT_GT(host.cache_counts().hits, before.hits);
    ASSERT_EQ(multiply(layer, *weight, starts), on_cpu);
    ASSERT_EQ(multiply(layer, *pack(layer, Placement::kDeviceAsHost), starts), on_cpu);
  }
}

TEST_P(HostWeightsTest, TheCacheTakesInTheExpertsThatAreUsed) {
  const Linear layer{.cols = 70, .inputs = 352, .precision = Precision::kCodes, .codes = kMxfp4};
  const std::unique_ptr<Weight> weight = pack(layer, Placement::kHost);
  HostWeights& host = *backend().host_weights();
  host.resize_cache(weight->bytes / 2);
  const Rows expected = multiply(layer, *weight, starts_with(3));
  HostWeights::CacheCounts last = host.cache_counts();
  ASSERT_LT(last.hits, last.uses);
  for (int round = 0; round < 20; ++round) {
    last = host.cache_counts();
    host.refresh_cache();
    ASSERT_EQ(multiply(layer, *weight, starts_with(3)), expected);
  }
  EXPECT_EQ(host.cache_counts().hits - last.hits, host.cache_counts().uses - last.uses);
}

TEST_P(HostWeightsTest, EveryFormatMatchesTheReferenceInAnyNumberOfRows) {
  for (Linear layer : kLayers) {
    layer.rounds_inputs = false;
    const std::unique_ptr<Weight> weight = pack(layer, Placement::kHost, 1);
    const Rows few = layer.multiply(backend(), *weight, 3);
    // The CPU has its own rounding of 8-bit inputs, and of the values of quantised weights.
    EXPECT_LE(relative_error(few, layer.multiply(*reference_, *layer.pack(*reference_), 3)),
              layer.precision == Precision::kBf16 ? layer.tolerance(backend()) : 0.03F)
        << layer.inputs << " x " << layer.cols;
    Rows many = layer.multiply(backend(), *weight, 300);  // the deepest layers take two jobs
    many.resize(3);
    EXPECT_EQ(many, few) << layer.inputs << " x " << layer.cols;
  }
}

FORERUN_TEST_ON(HostWeightsTest, std::vector<std::string>{"cuda"});

}  // namespace
}  // namespace forerun
