#include "bench/tower_speed.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/random.h"
#include "base/stopwatch.h"
#include "models/vision/vision_spec.h"

namespace forerun {
namespace {

constexpr int kTowerLayers = 27;

VisionSpec tower_spec() {
  const Json config{{"model_type", "qwen3_vl"}, {"vision_config", {{"depth", kTowerLayers}}}};
  const Json processor{{"size", {{"shortest_edge", 1 << 16}, {"longest_edge", 1 << 24}}}};
  return read_vision_spec({{config, kTowerShape}, {processor, kTowerShape}},
                          {.hidden = 4096, .num_layers = 36}, {});
}

struct TowerCost {
  double seconds;
  double flops;  // of the matmuls, and of attention without its heads' padding
};

TowerCost cost_of(const VisionTower& tower, PictureSize tile, int repeats) {
  const TowerConfig& c = tower.config();
  Backend& backend = tower.backend();
  std::vector<int> targets(c.rows_of(tile));
  std::iota(targets.begin(), targets.end(), 0);
  std::vector<std::uint8_t> rgb(3 * tile.pixels());
  for (int i = 0; i < std::ssize(rgb); ++i) rgb[i] = random_word(0, i);
  Arena arena(backend);
  const VisionTower::Memory memory(arena, tower, c.rows_of(tile));
  const Matrix features = arena.matrix(backend.traits().activations, c.rows_of(tile), c.feature_width());
  const std::unique_ptr<Fence> done = backend.make_fence();
  const auto encode = [&] {
    tower.encode(tile, rgb, targets, features, memory);
    done->record();
    done->wait();
  };

  double flops = 4.0 * memory.patches * memory.patches * c.hidden * kTowerLayers;
  tower.stack().observe_matmuls(
      [&](const MatmulOp& op) { flops += 2.0 * op.in.rows * op.weight.inputs * op.weight.cols; }, encode);
  std::vector<double> times;
  for (int i = 0; i < repeats; ++i) {
    const Stopwatch watch;
    encode();
    times.push_back(watch.seconds());
  }
  std::ranges::sort(times);
  return {times[times.size() / 2], flops};
}

}  // namespace

std::vector<WorkloadResult> measure_tower(Backend& backend, const BenchOptions& options) {
  const VisionSpec spec = tower_spec();
  const VisionTower tower(backend, spec.tower, *make_random_tensors(0, false), [](const std::string&) {});
  // A small picture, a square, a screen and a phone's photo. A CPU would take minutes for the larger ones.
  std::vector<PictureSize> pictures{{480, 640}, {1024, 1024}, {1080, 1920}, {3024, 4032}};
  if (!backend.traits().runs_ahead()) pictures.resize(1);
  std::vector<TowerCost> costs;
  costs.reserve(pictures.size());
  for (const PictureSize picture : pictures)
    costs.push_back(cost_of(tower, spec.lay_out(picture).tiles[0], options.repeats));
  const double library = backend.ceilings()->library_flops();  // last, since it heats the GPU

  std::vector<WorkloadResult> results;
  for (std::size_t i = 0; i < pictures.size(); ++i) {
    const std::string name = fmt::format("{} x {}, {} tokens", pictures[i].width, pictures[i].height,
                                         spec.tower.rows_of(spec.lay_out(pictures[i]).tiles[0]));
    const double rate = costs[i].flops / costs[i].seconds;
    results.push_back({name, 1e3 * costs[i].seconds, "ms"});
    results.push_back({name, rate / 1e9, "GFLOP/s"});
    if (library > 0) results.push_back({name, 100 * rate / library, "% of cuBLAS's rate"});
  }
  return results;
}

}  // namespace forerun
