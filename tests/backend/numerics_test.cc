#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "base/bf16.h"
#include "base/random.h"
#include "ops/speculate/sample.h"

namespace forerun {
namespace {

TEST(GumbelNoise, IsFiniteAndBoundedForExtremeWords) {
  std::vector<std::uint32_t> words{0, ~0U, ~0U - 1, ~0U - 127, ~0U - 128, ~0U - 255};
  for (int bit = 0; bit < 32; ++bit) words.insert(words.end(), {1U << bit, (1U << bit) - 1, (1U << bit) + 1});
  for (const std::uint32_t word : words) {
    EXPECT_GT(gumbel(word), -2.9F) << word;
    EXPECT_LT(gumbel(word), 22.9F) << word;
    EXPECT_LE(gumbel(word), gumbel_bound(word)) << word;
  }
  EXPECT_LT(gumbel(0) - gumbel(~0U), kMaxGap);
}

TEST(Halves, ConvertExactly) {
  EXPECT_EQ(half_to_float(0x3c00), 1.0F);
  EXPECT_EQ(half_to_float(0xfbff), -65504.0F);
  EXPECT_EQ(half_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(half_to_float(0x7c00), INFINITY);
  EXPECT_EQ(to_float(to_bf16(1 + 0x1p-8F)), 1.0F);  // ties go to even
  EXPECT_EQ(to_float(to_bf16(1 + 0x3p-8F)), 1 + 0x1p-6F);
  EXPECT_TRUE(std::isnan(to_float(to_bf16(float_from_bits(0x7fffffff)))));
}

}  // namespace
}  // namespace forerun
