#include "layers/rope.h"

#include <gtest/gtest.h>

#include <cmath>
#include <nlohmann/json.hpp>

namespace forerun {
namespace {

TEST(Rope, DeepSeeksYarn) {
  for (const auto& [sharpness, scale] : {std::pair{1.0, 0.1352338}, {0.707, 0.1147214}}) {
    const Json config{{"rope_scaling",
                       {{"type", "yarn"},
                        {"factor", 40},
                        {"original_max_position_embeddings", 4096},
                        {"mscale", sharpness},
                        {"mscale_all_dim", sharpness}}}};
    const Rope rope = read_rope(Fields(config, ""), "full_attention", 64, 163'840);
    for (const auto& [pair, frequency] : {std::pair{10, 0.0562341}, {16, 0.0055}, {31, 3.33380e-6}})
      EXPECT_NEAR(rope.frequencies[pair] / frequency, 1, 1e-5);
    EXPECT_EQ(rope.magnitude, 1);
    EXPECT_NEAR(rope.mla_score_scale / std::sqrt(192.0), scale, 1e-6);
  }
}

}  // namespace
}  // namespace forerun
