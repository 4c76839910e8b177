#include "load/sizing.h"

#include "engine/tiny_model.h"
#include "support/backends.h"
#include "support/observed_backend.h"

namespace forerun {
namespace {

TEST(Sizing, ALargeChunkTakesOnlyMemoryThatTheKvCacheLeaves) {
  ObservedBackend backend(make_reference_backend(), [](const Op&) {});
  const int usual = backend.own_traits.prefill_chunk;
  backend.own_traits.large_chunk = 8448;
  const Model model = make_tiny_model(backend);
  const auto limits = [&](int batch, double bytes) {
    EngineOptions options;
    options.draft = "none";
    options.max_batch = batch;
    options.kv_cache_tokens = 1 << 20;
    options.memory_share =
        (bytes + static_cast<double>(model.bytes())) / static_cast<double>(model.total_memory());
    return choose_limits(model, nullptr, options, [](const std::string&) {});
  };
  Limits roomy = limits(64, 2e9);
  EXPECT_EQ(roomy.prefill_chunk, 8448);
  EXPECT_LT(limits(1, 2e9).prefill_chunk, model.info().max_length + 768);

  roomy.prefill_chunk = usual;
  roomy.drafts = {kMaxNodes, 1024, kMaxNodes};
  const Limits tight = limits(64, round_bytes(model, nullptr, roomy, roomy.blocks + 2));
  EXPECT_EQ(std::pair(tight.prefill_chunk, tight.blocks), std::pair(usual, roomy.blocks));
}

}  // namespace
}  // namespace forerun
