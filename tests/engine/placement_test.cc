#include "load/placement.h"

#include <gmock/gmock.h>

namespace forerun {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// A head of 1 GB, and 10 layers of 0.1 GB. All but the first two also have 1 GB of experts.
std::vector<WeightSizes> model_weights(double staging = 1e8) {
  std::vector<WeightSizes> weights{{WeightKind::kFixed, -1, 1e9, 1e9, 0}};
  for (int layer = 0; layer < 10; ++layer) {
    weights.push_back({WeightKind::kDense, layer, 1e8, 1e8, staging});
    if (layer >= 2) weights.push_back({WeightKind::kExperts, layer, 1e9, 9e8, staging});
  }
  return weights;
}

std::pair<int, int> placed(double gpu, std::optional<int> experts = {}, std::optional<int> whole = {},
                           double host = 1e12) {
  const HostLayers layers = choose_host_layers(model_weights(), {gpu, gpu, gpu - 1e9, host}, experts, whole);
  return {layers.experts, layers.whole};
}

TEST(Placement, MovesTheFewestExpertsAndThenTheFewestLayers) {
  EXPECT_EQ(placed(10e9), std::pair(0, 0));
  EXPECT_EQ(placed(9.9e9), std::pair(3, 0));
  EXPECT_EQ(placed(5e9), std::pair(8, 0));
  EXPECT_EQ(placed(3.15e9), std::pair(10, 0));
  EXPECT_EQ(placed(2.75e9), std::pair(10, 0)) << "the context shrinks before whole layers leave";
  EXPECT_EQ(placed(1.75e9), std::pair(10, 4));
  EXPECT_EQ(placed(1.5e9), std::pair(10, 6));
}

TEST(Placement, MovesOneLayerOfADenseModelThatJustMisses) {
  std::vector<WeightSizes> dense = model_weights(1e7);
  std::erase_if(dense, [](const WeightSizes& weight) { return weight.kind == WeightKind::kExperts; });
  for (const std::optional<int> experts : {std::optional<int>(), std::optional(0)})
    EXPECT_EQ(choose_host_layers(dense, {1.99e9, 1.99e9, 1e9, 1e12}, experts, {}).whole, 1);
}

TEST(Placement, ShortensTheContextIfTheHostIsShortOfMemory) {
  EXPECT_EQ(placed(5.1e9, {}, {}, 5e9), std::pair(7, 0));
}

TEST(Placement, KeepsWhatTheFlagsFix) {
  EXPECT_EQ(placed(20e9, 1'000'000), std::pair(10, 0));
  EXPECT_EQ(placed(20e9, 2), std::pair(0, 0));
  EXPECT_EQ(placed(20e9, {}, 3), std::pair(3, 3));
  EXPECT_EQ(placed(1.75e9, 1'000'000), std::pair(10, 4));
}

TEST(Placement, SaysWhatWouldFit) {
  EXPECT_THAT([] { placed(5e9, 3); },
              ThrowsMessage<Error>(HasSubstr(
                  "GPU for that placement of the weights' 10.0 GB; --cpu-experts 8 --cpu-layers 0 would")));
  EXPECT_THAT([] { placed(5e9, 10, {}, 6e9); }, ThrowsMessage<Error>(HasSubstr("on the host")));
  EXPECT_THAT([] { placed(5.1e9, {}, {}, 3.5e9); }, ThrowsMessage<Error>(HasSubstr("have room for 9.0 GB")));
  EXPECT_THAT([] { placed(6e8); }, ThrowsMessage<Error>(HasSubstr("the GPU lacks 500 MB")));
}

TEST(Placement, GivesTheGpusExpertsTheHostsArithmeticIfTheyCanHaveIt) {
  EXPECT_EQ(model_weights().back().placement({}), Placement::kDevice);
  EXPECT_EQ(model_weights().back().placement({3}), Placement::kDeviceAsHost);
  EXPECT_EQ(model_weights(0).back().placement({3}), Placement::kDevice);
  EXPECT_EQ(model_weights()[1].placement({3}), Placement::kDevice);
}

}  // namespace
}  // namespace forerun
