// Lossless 12-bit weights, against the same kernels with 16-bit weights.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <tuple>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "support/buffers.h"
#include "support/emulated_kernels.h"

namespace forerun {
namespace {

using Bits = std::vector<std::uint32_t>;

Bits bits_of_rows(const Rows& rows) {
  Bits bits;
  for (const Floats& row : rows) std::ranges::transform(row, std::back_inserter(bits), bits_of);
  return bits;
}

class TwelveBitWeights : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (is_cuda()) {
      if (find_gpu_problem()) GTEST_SKIP() << "this machine or build has no cuda";
      backend_ = make_cuda_backend(2, 0, TwelveBits::kAlways);
      twin_ = make_cuda_backend(1, 0, TwelveBits::kNever);
      return;
    }
    for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
      if (kernels->has_twelve_bits) narrow_ = wide_ = *kernels;
    }
    wide_.has_twelve_bits = false;
    backend_ = make_cpu_backend(2, narrow_);
    twin_ = make_cpu_backend(1, wide_);
  }

  static bool is_cuda() { return GetParam() == "cuda"; }

  static WeightSource source_of(const std::vector<Bf16>& weights, int inputs, int groups = 1) {
    return {
        .outputs = static_cast<int>(weights.size()) / inputs / groups,
        .inputs = inputs,
        .read = [&weights, inputs](int first, int count,
                                   Bf16* out) { std::copy_n(&weights[first * inputs], count * inputs, out); },
        .groups = groups};
  }

  static Bits product(Backend& backend, const WeightSource& source, const Rows& in) {
    Arena arena(backend);
    const Matrix out = arena.matrix(DType::kF32, static_cast<int>(in.size()), source.outputs);
    const auto weight = backend.pack(source);
    backend.enqueue(MatmulOp{upload_rows(backend, arena, DType::kBf16, in), *weight, out});
    return bits_of_rows(download_rows(backend, out));
  }

  // One-hot rows read each weight through the matmul. They go in batches of every kind of tile.
  void expect_every_value(const std::vector<Bf16>& weights, int inputs, int groups = 1) {
    const WeightSource source = source_of(weights, inputs, groups);
    for (int first = 0, count = 1; first < inputs; first += count, count = count < 10 ? count + 1 : 140) {
      Rows in(count * groups, Floats(inputs));
      for (int row = 0; row < count * groups; ++row) in[row][(first + row % count) % inputs] = 1;
      ASSERT_EQ(product(*backend_, source, in), product(*twin_, source, in)) << first;
    }
    const Rows dense = random_rows(1, 19 * groups, inputs);
    EXPECT_EQ(product(*backend_, source, dense), product(*twin_, source, dense));

    const WeightSource table = source_of(weights, inputs);
    std::vector<Row> tokens(table.outputs);
    for (int token = 0; token < table.outputs; ++token) tokens[token].token = token;
    Arena arena(*backend_);
    const Matrix out = arena.matrix(DType::kF32, table.outputs, inputs);
    const auto packed = backend_->pack(table);
    backend_->enqueue(EmbedOp{*packed, arena.copy_of(tokens), out});
    Bits expected;
    for (const Bf16 weight : weights) expected.push_back(std::uint32_t{weight.bits} << 16);
    EXPECT_EQ(bits_of_rows(download_rows(*backend_, out)), expected);
  }

  double share_of_memory(const std::vector<Bf16>& weights, int inputs) {
    const WeightSource source = source_of(weights, inputs);
    return static_cast<double>(backend_->pack(source)->bytes) / static_cast<double>(source.bytes());
  }

  std::vector<Bf16> normal(int count) {
    std::vector<Bf16> weights(count);
    std::ranges::generate(weights,
                          [&] { return to_bf16(std::normal_distribution<float>(0, 0.02F)(random_)); });
    return weights;
  }

  cpu::Kernels narrow_ = cpu::kEmulatedAvx512Bf16Kernels;
  cpu::Kernels wide_ = narrow_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Backend> twin_;
  std::mt19937 random_{1};
};

INSTANTIATE_TEST_SUITE_P(, TwelveBitWeights, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

// The patterns of an output come from one stretch of 2,048, which is all that 12 bits span.
TEST_P(TwelveBitWeights, HoldEveryBitPattern) {
  std::vector<Bf16> weights(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) weights[bits].bits = static_cast<std::uint16_t>(bits);
  for (auto stretch = weights.begin(); stretch != weights.end(); stretch += 2048)
    std::shuffle(stretch, stretch + 2048, random_);
  EXPECT_LT(share_of_memory(weights, 128), 0.77);
  expect_every_value(weights, 128);
}

TEST_P(TwelveBitWeights, KeepTheSmallWeightsBesideOutliers) {
  constexpr int kInputs = 288;  // more than one chunk
  std::vector<Bf16> weights = normal(2 * 100 * kInputs);
  for (const int row : {0, 47, 48, 150}) weights[row * kInputs + row] = to_bf16(row % 2 == 0 ? 30.0F : -9.0F);
  for (const int input : {0, 1, 23, 24, 25, 31, 255, 256, kInputs - 1}) {
    for (const int row : {5, 6, 99, 199})
      weights[row * kInputs + input] = to_bf16(row == 6 ? -0.0F : 1e-9F * static_cast<float>(input));
  }
  std::fill_n(&weights[70 * kInputs], kInputs, Bf16{0});
  EXPECT_LT(share_of_memory(weights, kInputs), 0.8);
  expect_every_value(weights, kInputs, 2);
}

TEST_P(TwelveBitWeights, LeaveAPrunedMatrixIn16Bits) {
  std::vector<Bf16> weights = normal(60 * 64);
  for (std::size_t i = 0; i < weights.size(); i += 2) weights[i] = {0};
  EXPECT_EQ(share_of_memory(weights, 64), 1);
  expect_every_value(weights, 64);
}

// A warp's part of a tile holds 8 exceptions, each at most 63 below its base. Others are spilled.
TEST_P(TwelveBitWeights, KeepTheSmallWeightsThatCrowdATile) {
  constexpr int kInputs = 1024;
  std::vector<Bf16> weights = normal(1024 * kInputs);
  for (int row = 0; row < 16; ++row) weights[row * kInputs + 5] = {0};
  for (int count = 1; count <= 9; ++count) {
    for (int i = 0; i < count; ++i)
      weights[(16 * count + 3 * i % 16) * kInputs + 64 * count + 7 * i] = to_bf16(-1e-12F);
  }
  weights[500 * kInputs + 70] = to_bf16(1e20F);
  EXPECT_LT(share_of_memory(weights, kInputs), 0.8);
  expect_every_value(weights, kInputs);
}

TEST_P(TwelveBitWeights, AreHoppersDefaultForALargeMatrixThatIsNotPruned) {
  if (backend_->traits().arithmetic != "Hopper") GTEST_SKIP() << "only Hopper chooses by the size";
  const auto backend = make_cuda_backend(2);
  const auto share = [&](const std::vector<Bf16>& weights) {
    const WeightSource source = source_of(weights, 2048);
    EXPECT_EQ(backend->packed_bytes(source), backend->pack(source)->bytes);
    return static_cast<double>(backend->packed_bytes(source)) / static_cast<double>(source.bytes());
  };
  std::vector<Bf16> weights = normal(1 << 23);
  EXPECT_LT(share(weights), 0.8);
  EXPECT_EQ(share(normal(1 << 16)), 1);
  for (std::size_t i = 0; i < weights.size(); i += 50) weights[i] = {0};
  EXPECT_EQ(share(weights), 1);
}

TEST_P(TwelveBitWeights, GiveTheSameBitsInEveryCudaSchedule) {
  if (!is_cuda()) GTEST_SKIP() << "only CUDA has several schedules";
  for (const auto& [outputs, inputs, groups, rank] : {std::tuple{2100, 1100, 1, 0},
                                                      {24'600, 150, 1, 0},
                                                      {1600, 520, 4, 0},
                                                      {2100, 1100, 1, 16},
                                                      {24'600, 150, 1, 16}}) {
    std::vector<Bf16> weights = normal(groups * outputs * inputs);
    for (int row = 0; row < 16; ++row) weights[row * inputs + 5] = {0};
    WeightSource source = source_of(weights, inputs, groups);
    if (rank > 0)
      source.lora.push_back({outputs, inputs, rank, normal(rank * inputs), normal(outputs * rank)});
    EXPECT_LT(backend_->pack(source)->bytes, source.bytes());
    for (const int rows : {4, 12, 20, 64, 100, groups > 1 || outputs < 5000 ? 900 : 260}) {
      const Rows in = random_rows(1, rows, inputs);
      EXPECT_TRUE(product(*backend_, source, in) == product(*twin_, source, in))
          << outputs << ", " << rows << " rows";
    }
  }
}

}  // namespace
}  // namespace forerun
