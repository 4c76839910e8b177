#include <algorithm>
#include <cmath>

#include "support/backends.h"
#include "support/buffers.h"

namespace forerun {
namespace {

std::vector<Bf16> random_factor(std::uint64_t seed, int size, float scale) {
  std::vector<Bf16> values;
  for (const float value : random_floats(seed, size, scale)) values.push_back(to_bf16(value));
  return values;
}

struct AdaptedLayer {
  int cols;
  int inputs;
  std::vector<int> ranks;  // one for each equal slice of a group's outputs; 0 if it has no adapter
  Precision precision = Precision::kBf16;
  bool gated = false;
  bool is_dora = false;
  int groups = 1;

  std::unique_ptr<Weight> pack(Backend& backend) const {
    const int outputs = gated ? 2 * cols : cols;
    const float unit = 1 / std::sqrt(static_cast<float>(inputs));
    WeightSource source{.outputs = outputs,
                        .inputs = inputs,
                        .gated = gated,
                        .bias = random_floats(1, groups * outputs, 0.25F),
                        .read =
                            [&](int first, int count, Bf16* out) {
                              for (int row = first; row < first + count; ++row)
                                out = std::ranges::copy(random_factor(100 + row, inputs, unit), out).out;
                            },
                        .precision = precision,
                        .groups = groups,
                        .read_bytes = random_bytes(0, precision, inputs)};
    const int each = outputs / static_cast<int>(ranks.size());
    for (int part = 0; part < groups * std::ssize(ranks); ++part) {
      const int rank = ranks[part % ranks.size()];
      if (rank == 0) continue;
      source.lora.push_back({each, inputs, rank, random_factor(10 + part, rank * inputs, 2 * unit),
                             random_factor(50 + part, each * rank, 2 / std::sqrt(static_cast<float>(rank))),
                             is_dora ? random_floats(part, each, 2) : Floats(), part * each});
    }
    return backend.pack(source);
  }

  // The first group gets two rows and the last group the rest. `earlier` matmuls on other inputs run first.
  Rows multiply(Backend& backend, const Weight& weight, int rows, int earlier = 0) const {
    Arena arena(backend);
    const DType activations = backend.traits().activations;
    const Matrix out = arena.matrix(gated ? activations : DType::kF32, rows, cols);
    std::vector<int> starts(groups + 1, std::min(rows, 2));
    starts.front() = 0;
    starts.back() = rows;
    const Matrix in = upload_rows(backend, arena, activations, random_rows(3, rows, inputs));
    const Matrix other = upload_rows(backend, arena, activations, random_rows(9999, rows, inputs));
    const RowGroups row_groups{groups > 1 ? arena.copy_of(starts) : DeviceSpan<int>()};
    // On a GPU, a matmul that follows others computes A x by another path, and must not reuse their results.
    for (int i = 0; i < earlier; ++i)
      backend.enqueue(MatmulOp{other, weight, out, Write::kStore, row_groups});
    backend.enqueue(MatmulOp{in, weight, out, Write::kStore, row_groups});
    return download_rows(backend, out);
  }
};

const AdaptedLayer kAdaptedLayers[] = {
    {1, 1, {1}},
    {150, 200, {16, 0, 5}},
    {67, 1090, {16, 16}, Precision::kBf16, true, true},
    {130, 2100, {70}, Precision::kInt8, false, true},
    {40, 4200, {16}},
    {70, 330, {3, 20}, Precision::kInt4, true},
    {130, 700, {8, 8}, Precision::kW8A8},
    {67, 131, {4, 0}, Precision::kFp8, true},
    {40, 192, {16, 7}, Precision::kBf16, true, true, 4},
    {50, 192, {9}, Precision::kInt4, false, false, 3},
};

using Lora = OnEachBackend;

// The tolerance allows for A x in bf16. The matmul tests bound the base weight's rounding more tightly.
TEST_P(Lora, MatchesTheReference) {
  for (const AdaptedLayer& layer : kAdaptedLayers) {
    if (layer.precision == Precision::kFp8 && !backend().traits().has_fp8) continue;
    const Rows actual = layer.multiply(backend(), *layer.pack(backend()), 11);
    const Rows expected = layer.multiply(*reference_, *layer.pack(*reference_), 11);
    EXPECT_LT(relative_error(actual, expected), layer.precision == Precision::kBf16 ? 0.01 : 0.04)
        << layer.inputs;
  }
}

TEST_P(Lora, ARowHasTheSameBitsInAnyBatch) {
  for (const AdaptedLayer& layer : kAdaptedLayers) {
    if (layer.precision == Precision::kFp8 && !backend().traits().has_fp8) continue;
    const std::unique_ptr<Weight> weight = layer.pack(backend());
    const Rows all = layer.multiply(backend(), *weight, 70);
    for (const int rows : {1, 3, 16, 17, 33, 68})
      EXPECT_EQ(layer.multiply(backend(), *weight, rows, 1 + rows % 3), Rows(all.begin(), all.begin() + rows))
          << layer.inputs;
  }
}

TEST_P(Lora, ManyRowsOnAGpuHaveTheBitsOfFew) {
  if (backend().traits().name != "cuda") GTEST_SKIP() << "a CPU has one schedule";
  for (const Precision precision : {Precision::kBf16, Precision::kInt4, Precision::kW8A8}) {
    for (const int rows : {700, 40'000}) {  // 40,000 rows are processed in several parts
      const AdaptedLayer layer{
          rows == 700 ? 9600 : 70, rows == 700 ? 520 : 70, {16, 20}, precision, true, true};
      const std::unique_ptr<Weight> weight = layer.pack(backend());
      const Rows all = layer.multiply(backend(), *weight, rows);
      EXPECT_EQ(layer.multiply(backend(), *weight, 9, 3), Rows(all.begin(), all.begin() + 9));
      if (rows == 700) continue;
      const Rows expected = layer.multiply(*reference_, *layer.pack(*reference_), rows);
      EXPECT_LT(relative_error(all, expected), 0.04);
    }
  }
}

TEST_P(Lora, AnEmbeddingGetsItsAdapter) {
  const AdaptedLayer table{150, 70, {5}};
  const auto embed = [&](Backend& on) {
    Arena arena(on);
    const Matrix out = arena.matrix(DType::kF32, 3, table.inputs);
    on.enqueue(EmbedOp{*table.pack(on),
                       arena.copy_of(std::vector<Row>{{.token = 0}, {.token = 149}, {.token = 77}}), out});
    return download_rows(on, out);
  };
  EXPECT_LT(relative_error(embed(backend()), embed(*reference_)), 1e-5);
}

FORERUN_TEST_ON(Lora, fast_backends());

}  // namespace
}  // namespace forerun
