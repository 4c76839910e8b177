#include "models/vision/tower.h"

#include <algorithm>
#include <numeric>

#include "layers/builder.h"

namespace forerun {
namespace {

// The text model loads last, and reports both models' unused tensors.
struct UncheckedTensors final : TensorsView {
  using TensorsView::TensorsView;
  void check_unused() const override {}
};

}  // namespace

VisionTower::VisionTower(Backend& backend, const TowerConfig& config, Tensors& tensors, const Notify& notify)
    : config_(config), stack_({}), layers_(config.make_layers(Builder(stack_), config)) {
  if (config.heads.kv > 0) config_.heads.stride = backend.head_stride(config.heads);
  Builder(stack_).on_load(
      [this](WeightLoader& loader) { frequencies_ = loader.upload(config_.frequencies); });
  UncheckedTensors unchecked(tensors);
  stack_.load(backend, unchecked, {.notify = notify, .has_many_rows = true});
}

// Enough to fill a GPU, and few enough to stay in a CPU's caches.
int VisionTower::chunk_patches() const {
  return round_up(4 * backend().traits().prefill_chunk, config_.merge * config_.merge);
}

VisionTower::Memory::Memory(Arena& arena, const VisionTower& tower, int max_rows)
    : patches(max_rows * tower.config_.merge * tower.config_.merge),
      workspace(arena, tower.stack_,
                {tower.config_.hidden, std::min(patches, tower.chunk_patches()), patches}) {
  const TowerConfig& c = tower.config_;
  const Backend& backend = tower.backend();
  pixels = static_cast<std::uint8_t*>(arena.raw(std::size_t{3} * patches * c.patch.edge * c.patch.edge));
  targets = arena.span<int>(max_rows);
  states = arena.matrix(DType::kF32, patches, c.hidden);
  if (c.heads.kv == 0) return;
  std::vector<int> blocks(ceil_div(patches, kBlockTokens));
  std::iota(blocks.begin(), blocks.end(), 0);
  batch = {.runs = arena.span<SequenceRows>(ceil_div(patches, tower.chunk_patches())),
           .rows = arena.span<Row>(patches),
           .near_cells = arena.table<int>(patches, kNearKeys),
           .blocks = {arena.copy_of(blocks).data, static_cast<int>(blocks.size())},
           .shares_keys = true};
  queries = arena.matrix(backend.traits().queries, patches, c.heads.queries * c.heads.stride);
  rotations = arena.matrix(DType::kF32, patches, c.heads.head_dim);
  kv.heads = c.heads;
  kv.data = static_cast<Bf16*>(arena.raw(sizeof(Bf16) * kv.block_size() * blocks.size()));
  space = {.max_rows = std::min(patches, tower.chunk_patches()), .max_length = patches};
  space.scratch = arena.raw(backend.attention_scratch_bytes(c.heads, space));
}

void VisionTower::encode(PictureSize size, std::span<const std::uint8_t> rgb, std::span<const int> targets,
                         Matrix features, const Memory& memory) const {
  const int merge = config_.merge;
  const PatchGrid grid{size.height / config_.patch.edge, size.width / config_.patch.edge, merge};
  const int patches = grid.height * grid.width;
  const int square = merge * merge;
  FORERUN_CHECK(patches <= memory.patches && rgb.size() == 3 * size.pixels() &&
                std::ssize(targets) * square == patches);
  backend().upload(memory.pixels, rgb.data(), rgb.size());
  backend().upload(memory.targets.data, targets.data(), targets.size_bytes());

  const bool attends = config_.heads.kv > 0;
  const int step = round_up(ceil_div(patches, ceil_div(patches, chunk_patches())), square);
  std::vector<SequenceRows> runs;
  std::vector<PatchChunk> chunks;
  for (int first = 0; first < patches; first += step) {
    const int count = std::min(step, patches - first);
    PatchChunk chunk{.f = {stack_, memory.workspace, memory.no_caches, memory.batch},
                     .grid = {grid.height, grid.width, merge, first},
                     .pixels = memory.pixels,
                     .states = memory.states.from(first).first(count),
                     .kv = memory.kv,
                     .space = memory.space,
                     .targets = {memory.targets.data + first / square, count / square},
                     .features = features};
    if (attends) {
      chunk.f.batch.runs = {memory.batch.runs.data + runs.size(), 1};
      chunk.f.batch.rows = {memory.batch.rows.data + first, count};
      chunk.queries = memory.queries.from(first).first(count);
      chunk.rotations = memory.rotations.from(first).first(count);
      runs.push_back({.rows = count, .is_prefill = true});
    }
    chunks.push_back(chunk);
  }
  if (attends) {
    upload(backend(), memory.batch.runs, runs);
    stack_.enqueue(LayOutPatchesOp{grid, frequencies_, memory.batch.rows.first(patches),
                                   memory.batch.near_cells, memory.rotations});
  }
  (*layers_)(chunks);
}

}  // namespace forerun
