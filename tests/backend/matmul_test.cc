#include <algorithm>
#include <cmath>

#include "support/backends.h"
#include "support/buffers.h"

namespace forerun {
namespace {

struct Layer {
  int cols;
  int inputs;
  bool gated = false;
  bool biased = false;
  Write write = Write::kStore;

  Rows values() const {
    return random_rows(1, gated ? 2 * cols : cols, inputs, 2 / std::sqrt(static_cast<float>(inputs)));
  }

  std::unique_ptr<Weight> pack(Backend& backend) const {
    const Rows rows = values();
    const auto outputs = static_cast<int>(rows.size());
    return backend.pack({outputs, inputs, gated, biased ? random_floats(2, outputs) : Floats(),
                         [&](int first, int count, Bf16* out) {
                           for (int row = first; row < first + count; ++row)
                             out = std::ranges::transform(rows[row], out, to_bf16).out;
                         }});
  }

  DType output_type(const Backend& backend) const {
    return gated ? backend.traits().activations : DType::kF32;
  }

  // Row i's input, and what its output holds before, do not depend on `rows`. A spare row must stay as it
  // was.
  Rows multiply(Backend& backend, const Weight& weight, int rows) const {
    Arena arena(backend);
    const Rows before = random_rows(4, rows + 1, cols);
    const Matrix out = upload_rows(backend, arena, output_type(backend), before);
    backend.matmul(upload_rows(backend, arena, backend.traits().activations, random_rows(3, rows, inputs)),
                   weight, out.first(rows), write);
    Rows result = download_rows(backend, out);
    EXPECT_EQ(result.back(), before.back());
    result.pop_back();
    return result;
  }
};

// Awkward sizes, and some deep enough for several chunks and segments.
const Layer kLayers[] = {{1, 1},
                         {50, 37, false, true},
                         {129, 200, false, false, Write::kAdd},
                         {67, 131, true, true},
                         {70, 1090, true},
                         {130, 2100, false, true, Write::kAdd}};

using Matmul = OnEachBackend;

TEST_P(Matmul, MatchesThePlainProduct) {
  for (const Layer& layer : kLayers) {
    const auto weight = layer.pack(backend());
    const auto plain = layer.pack(*reference_);
    for (const int rows : {1, 3, 17}) {
      EXPECT_LE(
          relative_error(layer.multiply(backend(), *weight, rows), layer.multiply(*reference_, *plain, rows)),
          tolerance_of(layer.output_type(backend())))
          << rows << " x " << layer.inputs << " x " << layer.cols;
    }
  }
}

TEST_P(Matmul, GivesARowTheSameBitsWithAnyRowsAndThreads) {
  const auto threaded = with_threads(3);
  for (const Layer& layer : {kLayers[2], kLayers[4]}) {
    const Rows all = layer.multiply(backend(), *layer.pack(backend()), 140);
    const auto weight = layer.pack(*threaded);
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33, 65}) {
      EXPECT_EQ(layer.multiply(*threaded, *weight, rows), Rows(all.begin(), all.begin() + rows))
          << rows << " rows";
    }
  }
}

TEST_P(Matmul, GivesTheSameBitsInTheWideSchedule) {
  if (GetParam() != "cuda") GTEST_SKIP() << "only CUDA has a second schedule";
  for (const Layer& layer : {Layer{2100, 4200, false, true, Write::kAdd}, Layer{1030, 1500, true, true}}) {
    const auto weight = layer.pack(backend());
    const Rows all = layer.multiply(backend(), *weight, 1100);
    EXPECT_LE(relative_error({all[0]}, layer.multiply(*reference_, *layer.pack(*reference_), 1)),
              tolerance_of(layer.output_type(backend())));
    for (const int rows : {1, 64, 300})
      EXPECT_EQ(layer.multiply(backend(), *weight, rows), Rows(all.begin(), all.begin() + rows));
  }
}

TEST_P(Matmul, WeightsServeAsAnEmbedding) {
  const Layer layer{300, 75};
  const auto table = layer.pack(backend());
  Arena arena(backend());
  const Matrix out = arena.matrix(DType::kF32, 3, layer.inputs);
  backend().embed(*table, arena.copy_of(std::vector<Row>{{299}, {0}, {133}}), out);
  const Rows values = layer.values();
  EXPECT_EQ(download_rows(backend(), out), (Rows{values[299], values[0], values[133]}));
}

FORERUN_TEST_ON(Matmul, fast_backends());

}  // namespace
}  // namespace forerun
