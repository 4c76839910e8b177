#include "layers/layer_stack.h"

#include <climits>
#include <utility>

#include "backend/quantize.h"
#include "layers/moe.h"

namespace forerun {

int LayerStack::max_length() const {
  int length = INT_MAX;
  for (const RopeTable& table : ropes_) length = std::min(length, table.rope.max_length);
  return length;
}

void LayerStack::load(Backend& backend, Tensors& tensors, const WeightOptions& options) {
  FORERUN_CHECK(!layout_error_);
  backend_ = &backend;
  WeightLoader loader(backend, tensors, vectors_.emplace(backend), options);
  for (RopeTable& table : ropes_) table.frequencies = loader.upload(table.rope.frequencies);
  for (const auto& load : std::exchange(loads_, {})) load(loader);
  is_quantized_ = loader.is_quantized();
  if (options.place) options.place(loader.pending());
  refittable_ = loader.refittable();
  bytes_ = loader.pack_all(options_.ranks);
}

void LayerStack::refit(const Importances& importances) {
  for (auto& [handle, source, kind, layer] : std::exchange(refittable_, {})) {
    const auto found = importances.find(handle->get());
    if (found == importances.end()) continue;
    source.codes = fitted_int4(source, found->second);
    handle->reset();
    *handle = backend_->pack(source);
  }
}

void LayerStack::enqueue(const Op& op) const {
  if (recorded_) return recorded_->push_back(op);
  if (const auto* both = std::get_if<NormedMatmulOp>(&op); both != nullptr && observe_) {
    enqueue(both->norm);
    return enqueue(both->matmul);
  }
  if (const auto* both = std::get_if<RoutedMatmulOp>(&op); both != nullptr && observe_) {
    enqueue(both->route);
    return enqueue(both->matmul);
  }
  if (const auto* matmul = std::get_if<MatmulOp>(&op); matmul != nullptr && observe_) observe_(*matmul);
  backend_->enqueue(op);
}

void LayerStack::observe_matmuls(std::function<void(const MatmulOp&)> observe,
                                 const std::function<void()>& run) const {
  observe_ = std::move(observe);
  run();
  observe_ = nullptr;
}

std::vector<Op> LayerStack::record(const std::function<void()>& run) const {
  recorded_.emplace();
  run();
  return std::exchange(recorded_, std::nullopt).value_or(std::vector<Op>());
}

PackedBytes LayerStack::active_bytes() const {
  PackedBytes bytes;
  for (const WeightPtr* weight : dense_weights_) {
    if (*weight) bytes.add((*weight)->bytes, (*weight)->placement == Placement::kHost);
  }
  for (const Moe* moe : moe_layers_)
    bytes.add(moe->experts_per_row() * moe->expert_bytes(), moe->is_on_host());
  return bytes;
}

Caches LayerStack::allocate_caches(Arena& arena, const CacheSizes& sizes) const {
  Caches caches(caches_.size());
  if (stats_.recurrent_layers > 0) {
    caches.recurrent.slots = sizes.slots;
    caches.recurrent.states = arena.matrix(DType::kF32, sizes.slots + sizes.snapshots,
                                           static_cast<int>(stats_.state_bytes / sizeof(float)));
    if (const Matrix states = caches.recurrent.states; sizes.snapshots > 0) {
      caches.recurrent.snapshot_points = arena.table<SnapshotPoint>(sizes.slots, kMaxSnapshotPoints);
      caches.regions.push_back({kSnapshotEntry,
                                states.data != nullptr ? states.from(sizes.slots).data : nullptr,
                                states.row_bytes()});
    }
  }
  if (stats_.expiring_window() > 0)
    caches.window_blocks = arena.table<int>(sizes.slots, sizes.blocks_per_slot);
  if (caches.shard = sizes.shard; sizes.shard.count > 1)
    caches.shard_blocks = arena.table<int>(sizes.slots, sizes.blocks_per_slot / sizes.shard.count);
  for (const auto& cache : caches_) cache->allocate(arena, *backend_, sizes, caches);
  return caches;
}

}  // namespace forerun
