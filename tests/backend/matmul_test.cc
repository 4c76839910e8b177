#include "backend/conformance.h"
#include "backend/linear_cases.h"

namespace forerun {

FORERUN_CONFORMANCE_TEST(MatmulOp, MatchesThePlainProduct) {
  for (Linear layer : kLayers) {
    if (!layer.runs_on(backend())) continue;
    layer.rounds_inputs = GetParam() == "cuda";
    const auto weight = layer.pack(backend());
    const auto plain = layer.pack_like(backend(), *reference_);
    for (const int rows : {1, 3, 17}) {
      EXPECT_LE(
          relative_error(layer.multiply(backend(), *weight, rows), layer.multiply(*reference_, *plain, rows)),
          layer.tolerance(backend()))
          << rows << " x " << layer.inputs << " x " << layer.cols;
    }
  }
}

TEST_P(MatmulOpTest, StoresQ4KInAsManyBytesAsItsFile) {
  if (backend().traits().name != "cpu")
    GTEST_SKIP() << "only the CPU keeps the scales of K-quants in two levels";
  const Linear layer{.cols = 48,
                     .inputs = 2 * kSuperBlock,
                     .precision = Precision::kCodes,
                     .codes = {4, 32, -1, nullptr, 6}};
  const auto weight = layer.pack(backend());
  EXPECT_EQ(weight->bytes, 48 * 2 * 144);
  const Rows expected = layer.multiply(*reference_, *layer.pack(*reference_), 1);
  EXPECT_LE(relative_error(layer.multiply(backend(), *weight, 1), expected), layer.tolerance(backend()));
}

TEST_P(MatmulOpTest, StoresLowBitFormatsInAboutTheBytesOfTheirFiles) {
  // Q2_K, Q3_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS and IQ3_S, as in kLayers.
  constexpr int kBlockBytes[] = {84, 110, 50, 56, 66, 74, 82, 98, 110};
  const int* bytes = kBlockBytes;
  for (Linear layer : kLayers) {
    if (!layer.codes.is_low_bit()) continue;
    layer.cols = 48, layer.inputs = kSuperBlock, layer.gated = false;
    const auto weight = layer.pack(backend());
    EXPECT_LE(weight->bytes, 1.1 * 48 * *bytes) << *bytes;
    EXPECT_LE(relative_error(layer.multiply(backend(), *weight, 1),
                             layer.multiply(*reference_, *layer.pack_like(backend(), *reference_), 1)),
              layer.tolerance(backend()));
    ++bytes;
  }
  EXPECT_EQ(bytes, std::end(kBlockBytes));
}

TEST_P(MatmulOpTest, KeepsAGateAndItsUpProjectionInTheirOwnFormats) {
  constexpr int kCols = 48;
  const CodedMatrix gate = random_codes({4, 32, -1, nullptr, 6}, kSuperBlock);
  const CodedMatrix up =
      random_codes(with_grid(0, 16, random_grid<9, 8, true, 0x77777777>()).codes, kSuperBlock);
  const Linear layer{.cols = kCols,
                     .inputs = kSuperBlock,
                     .gated = true,
                     .biased = true,
                     .precision = Precision::kCodes,
                     .codes = gate.format.with(up.format)};
  const Rows unused;
  WeightSource source = layer.source_of(unused);
  source.codes.read = [&](int first, int count, CodeRows out) {
    for (int i = 0; i < count; ++i)
      (first + i < kCols ? gate : up).read(first + i, 1, out.from(i * kSuperBlock));
  };
  source.codes.format_of_rows = [&](int first, int) { return (first < kCols ? gate : up).format; };
  const auto weight = backend().pack(source);
  const bool is_cuda = GetParam() == "cuda";
  EXPECT_EQ(weight->bytes, kCols * ((is_cuda ? 160 : 144) + 80));
  if (is_cuda)
    source.precision = Precision::kBf16,
    source.read = widened(std::exchange(source.codes, {}).read, kSuperBlock);
  const auto plain = reference_->pack(source);
  for (const int rows : {1, 70})
    EXPECT_LE(
        relative_error(layer.multiply(backend(), *weight, rows), layer.multiply(*reference_, *plain, rows)),
        layer.tolerance(backend()));
}

TEST_P(MatmulOpTest, TheLargestCodesTimesTheLargestInputsDoNotOverflow) {
  for (const Precision precision : {Precision::kInt4, Precision::kInt8}) {
    const Linear layer{.cols = 1, .inputs = kGroupInputs, .precision = precision};
    Floats weights(kGroupInputs, 1);
    weights[0] = -1;
    Arena arena(backend());
    const Rows in{Floats(kGroupInputs, 1), Floats(kGroupInputs, -1)};
    const Matrix out = arena.matrix(DType::kF32, 2, 1);
    backend().enqueue(MatmulOp{upload_rows(backend(), arena, backend().traits().activations, in),
                               *layer.pack(backend(), {weights}), out});
    EXPECT_LE(relative_error(download_rows(backend(), out), {{kGroupInputs - 2}, {2 - kGroupInputs}}), 0.02F);
  }
}

TEST_P(MatmulOpTest, GivesARowTheSameBitsWithAnyRowsAndThreads) {
  const auto threaded = with_threads(3);
  for (const Linear& layer : {kLayers[2], kLayers[4], kLayers[7], kLayers[9], kLayers[12], kLayers[15],
                              kLayers[21], kLayers[30], kLayers[31], kLayers[34], kLayers[40]}) {
    if (!layer.runs_on(backend())) continue;
    const Rows all = layer.multiply(backend(), *layer.pack(backend()), 140);
    const auto weight = layer.pack(*threaded);
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33, 65}) {
      EXPECT_EQ(layer.multiply(*threaded, *weight, rows), Rows(all.begin(), all.begin() + rows))
          << rows << " rows";
    }
  }
}

TEST_P(MatmulOpTest, GivesTheSameBitsInTheWideSchedule) {
  if (GetParam() != "cuda") GTEST_SKIP() << "only CUDA has a second schedule";
  for (const Linear& layer :
       {Linear{2100, 4200, false, true, Write::kAdd}, Linear{1030, 1500, true, true},
        Linear{2100, 4200, false, true, Write::kAdd, Precision::kW8A8},
        Linear{1030, 1500, true, true, Write::kStore, Precision::kFp8},
        Linear{2100, 2100, false, true, Write::kAdd, Precision::kInt4},
        Linear{1030, 1500, true, true, Write::kStore, Precision::kInt8},
        Linear{.cols = 2100, .inputs = 1056, .precision = Precision::kCodes, .codes = {6, 16, 32}},
        Linear{.cols = 2100, .inputs = 1056, .precision = Precision::kCodes, .codes = kMxfp4},
        with_grid(2100, 16, random_grid<10, 8, true, 0x77777777>()),
        Linear{.cols = 2100, .inputs = 2100, .precision = Precision::kFp8, .one_scale = true},
        Linear{.cols = 4100, .inputs = 300, .gated = true, .precision = Precision::kFp8, .one_scale = true},
        Linear{12'340, 150, true, true}}) {
    if (!layer.runs_on(backend())) continue;
    const auto weight = layer.pack(backend());
    const Rows all = layer.multiply(backend(), *weight, 1100);
    EXPECT_LE(
        relative_error({all[0]}, layer.multiply(*reference_, *layer.pack_like(backend(), *reference_), 1)),
        layer.tolerance(backend()));
    for (const int rows : {1, 64, 300, 700})
      EXPECT_EQ(layer.multiply(backend(), *weight, rows), Rows(all.begin(), all.begin() + rows));
  }
}

FORERUN_CONFORMANCE_TEST(EmbedOp, ReturnsBf16RowsExactly) {
  const Linear layer{300, 75};
  const auto table = layer.pack(backend());
  Arena arena(backend());
  const Matrix out = arena.matrix(DType::kF32, 3, layer.inputs);
  backend().enqueue(EmbedOp{*table, arena.copy_of(std::vector<Row>{{299}, {0}, {133}}), out});
  const Rows values = layer.values();
  EXPECT_EQ(download_rows(backend(), out), (Rows{values[299], values[0], values[133]}));
}

// The weights are uniform, so with n levels the error should be about 1 / n of the largest weight.
TEST_P(EmbedOpTest, QuantisedWeightsStayWithinAStep) {
  for (const Precision precision : {Precision::kInt4, Precision::kInt8}) {
    const Linear layer{.cols = 40, .inputs = 150, .precision = precision};
    Arena arena(backend());
    const Matrix out = arena.matrix(DType::kF32, 2, layer.inputs);
    backend().enqueue(EmbedOp{*layer.pack(backend()), arena.copy_of(std::vector<Row>{{39}, {4}}), out});
    const float error =
        relative_error(download_rows(backend(), out), {layer.values()[39], layer.values()[4]});
    EXPECT_GT(error, 0.5F / static_cast<float>(1 << bits_in(precision)));
    EXPECT_LT(error, 2.0F / static_cast<float>(1 << bits_in(precision)));
  }
}

TEST_P(EmbedOpTest, MatchesTheReferenceInEveryFormat) {
  for (const Linear& layer : kLayers) {
    if (layer.gated || keeps_bytes(layer.precision)) continue;
    const auto rows_of = [&](Backend& on) {
      Arena arena(on);
      const Matrix out = arena.matrix(DType::kF32, 2, layer.inputs);
      on.enqueue(EmbedOp{*layer.pack(on), arena.copy_of(std::vector<Row>{{0}, {layer.cols - 1}}), out});
      return download_rows(on, out);
    };
    EXPECT_LE(relative_error(rows_of(backend()), rows_of(*reference_)), GetParam() == "cuda" ? 0x1p-8F : 0)
        << layer.cols << " x " << layer.inputs;
  }
}

}  // namespace forerun
