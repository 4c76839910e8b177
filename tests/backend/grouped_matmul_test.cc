#include <algorithm>
#include <numeric>

#include "support/backends.h"
#include "support/buffers.h"

namespace forerun {
namespace {

// The weights of MoE experts, stacked as the groups of one matmul.
struct Stack {
  static constexpr int kInputs = 300;

  Precision precision;
  bool gated;

  WeightSource source(int first_group, int groups) const {
    const int outputs = gated ? 134 : 70;
    const auto read = [=](int first, int count, Bf16* out) {
      for (int row = first; row < first + count; ++row)
        out =
            std::ranges::transform(random_floats(first_group * outputs + row, kInputs, 0.125F), out, to_bf16)
                .out;
    };
    return {outputs, kInputs,   gated,  {},
            read,    precision, groups, random_bytes(first_group * outputs, precision, kInputs)};
  }

  Rows multiply(Backend& backend, const WeightSource& weights, const Rows& in,
                const std::vector<int>& starts) const {
    Arena arena(backend);
    const Matrix out = arena.matrix(gated ? backend.traits().activations : DType::kF32,
                                    static_cast<int>(in.size()), weights.cols());
    const std::unique_ptr<Weight> packed = backend.pack(weights);
    backend.enqueue(MatmulOp{upload_rows(backend, arena, backend.traits().activations, in),
                             *packed,
                             out,
                             Write::kStore,
                             {starts.empty() ? DeviceSpan<int>{} : arena.copy_of(starts)}});
    return download_rows(backend, out);
  }
};

using GroupedMatmul = OnEachBackend;

TEST_P(GroupedMatmul, MatchesTheReferenceAndGivesARowTheSameBitsInAnyBatch) {
  const int groups = GetParam() == "cuda" ? 140 : 37;  // a warp searches 128 groups at a time
  std::vector<int> starts(groups + 1);
  for (int group = 0; group < groups; ++group)
    starts[group + 1] = starts[group] + (group == 35 ? 140 : group % 5 == 1 ? group % 14 : 0);
  Rows values = random_rows(1, starts.back() + 3, Stack::kInputs);
  values[starts[35]].assign(Stack::kInputs, 0);
  for (const Stack stack : {Stack{Precision::kBf16, false},
                            {Precision::kBf16, true},
                            {Precision::kW8A8, false},
                            {Precision::kW8A8, true},
                            {Precision::kFp8, false},
                            {Precision::kFp8, true},
                            {Precision::kInt4, true}}) {
    if (stack.precision == Precision::kFp8 && !backend().traits().has_fp8) continue;
    const WeightSource all = stack.source(0, groups);
    // A CPU does not round its inputs to FP8.
    const Rows in = stack.precision == Precision::kFp8 && GetParam() != "cuda" ? on_fp8_grid(values) : values;
    const Rows together = stack.multiply(backend(), all, in, starts);
    const Rows expected = stack.multiply(*reference_, all, in, starts);
    EXPECT_LE(relative_error(together, expected),
              tolerance_of(stack.gated ? backend().traits().activations : DType::kF32, stack.precision) +
                  (stack.precision == Precision::kInt4 ? 0.02F : 0));  // the CPU rounds their inputs to bytes
    EXPECT_EQ(together.back(), Floats(all.cols()));
    const Floats& row = in[starts[36] - 1];
    EXPECT_EQ(expected[starts[36] - 1], stack.multiply(*reference_, stack.source(35, 1), {row}, {})[0]);
    EXPECT_EQ(together[starts[36] - 1], stack.multiply(backend(), all, Rows(groups, row), {})[35]);
  }
}

TEST_P(GroupedMatmul, FindsEachRowAmongVeryManyGroups) {
  if (GetParam() != "cuda") GTEST_SKIP() << "only CUDA searches for a group in several passes";
  constexpr int kGroups = 1100;
  std::vector<int> starts(kGroups + 1);
  std::iota(starts.begin(), starts.end(), 0);
  const Rows in = random_rows(1, kGroups, Stack::kInputs);
  for (const Stack stack : {Stack{Precision::kBf16, true}, {Precision::kInt4, false}}) {
    const WeightSource weights = stack.source(0, kGroups);
    const Rows all = stack.multiply(backend(), weights, in, starts);
    std::vector<int> few(kGroups + 1);  // only groups 0, 300, 600 and 900 have a row
    for (int group = 0; group <= kGroups; ++group) few[group] = ceil_div(group, 300);
    EXPECT_EQ(stack.multiply(backend(), weights, {in[0], in[300], in[600], in[900]}, few),
              (Rows{all[0], all[300], all[600], all[900]}));
  }
}

TEST_P(GroupedMatmul, RowsBeyondTheBufferOfQuantisedInputsGetTheSameBits) {
  if (GetParam() != "cuda") GTEST_SKIP() << "only CUDA has such a buffer";
  const Stack stack{Precision::kW8A8, false};
  const Rows in = random_rows(1, 40'000, Stack::kInputs);
  const Rows all = stack.multiply(backend(), stack.source(0, 3), in, {0, 100, 35'000, 40'000});
  for (const auto& [group, row] : {std::pair{0, 99}, {1, 32'767}, {1, 32'768}, {2, 39'999}})
    EXPECT_EQ(all[row], stack.multiply(backend(), stack.source(group, 1), {in[row]}, {})[0]);
}

FORERUN_TEST_ON(GroupedMatmul, fast_backends());

}  // namespace
}  // namespace forerun
