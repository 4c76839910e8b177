#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "layers/forward.h"

namespace forerun {

// A layer's constructor declares its weights, caches and scratch buffers through a Builder, and the layer
// must not move afterwards. `b / "self_attn"` appends that module to the prefix of tensor names.
class Builder {
 public:
  explicit Builder(LayerStack& stack) : stack_(&stack) {}

  Builder operator/(std::string_view module) const;
  Builder operator/(int index) const { return *this / std::to_string(index); }
  Builder layer(int index) const;  // of a decoder: the module model.layers.INDEX
  std::string name(std::string_view tensor) const { return prefix_ + std::string(tensor); }

  const BuildOptions& options() const { return stack_->options_; }
  LayerStats& stats() const { return stack_->stats_; }

  // A builder whose weights are left out of the cost of a forward pass.
  Builder uncounted() const;
  // A builder whose attention layers support store_kv(), as a drafter needs.
  Builder with_store_kv() const;
  bool needs_store_kv() const { return needs_store_kv_; }
  // A builder whose weights are not loaded if an earlier on_load() has set `is_replaced`.
  Builder skipped_if(const bool& is_replaced) const;

  // LayerStack::load() calls `load` later, so it must not refer to the constructor's arguments.
  void on_load(std::function<void(WeightLoader&)> load) const;
  void count_parameters(std::int64_t parameters) const;  // of the decoder's layer
  // Keeps the decoder's layer in one pipeline stage with an earlier one.
  void reads_layer(int index) const;
  void reads_previous_layer() const { reads_layer(layer_ - 1); }
  void count_dense(const WeightPtr& weight, std::int64_t parameters) const;
  void add_moe(const Moe& moe) const { stack_->moe_layers_.push_back(&moe); }
  // Registers an embedding. In a quantised copy of a model, returns the original's to share; else null.
  const WeightPtr* share_embedding(const std::string& name, const WeightPtr& own) const;

  // Tensor parallelism: this rank's part of a dimension. What cannot be split is recorded as a layout error.
  Slice split_heads(int heads, std::string_view what = "heads") const;
  // With fewer heads than ranks, several ranks have the same one.
  Slice split_kv_heads(int heads, std::string_view what = "KV heads") const;
  Slice split_width(int width) const;
  void refuse_layout(std::string why) const;

  // Adds a layer to the cache of that kind and shape. The new layer is the cache's last.
  template <class Kind>
  Kind& add_to_cache(const typename Kind::Shape& shape) const {
    for (const auto& cache : stack_->caches_) {
      if (auto* same = dynamic_cast<Kind*>(cache.get()); same != nullptr && same->shape == shape) {
        ++same->layers;
        return *same;
      }
    }
    auto cache = std::make_unique<Kind>();
    cache->shape = shape;
    cache->index = static_cast<int>(stack_->caches_.size());
    cache->layers = 1;
    return static_cast<Kind&>(*stack_->caches_.emplace_back(std::move(cache)));
  }

  // Returns the index of its table of cosines and sines, which layers with equal RoPE share.
  int rope(Rope rope) const;
  // A layer's sliding window, limited by BuildOptions::max_window. 0 is full attention.
  int window(int configured) const;

  // Scratch buffers. All layers that give the same key share one, which make(allocator) creates.
  template <class Make>
  auto scratch(const std::string& key, const Make& make) const {
    using T = std::invoke_result_t<Make, const ScratchAllocator&>;
    return Scratch<T>{add_scratch(
        {key, [make](const ScratchAllocator& allocator) { return std::make_shared<T>(make(allocator)); }})};
  }
  // Scratch matrices. Only equal widths share one, since a matmul needs zeros after its input's columns.
  Scratch<Matrix> f32(std::string_view name, int cols) const;
  Scratch<Matrix> activations(std::string_view name, int cols) const;

 private:
  int add_scratch(LayerStack::ScratchMaker maker) const;

  LayerStack* stack_;
  std::string prefix_;
  int layer_ = -1;
  bool is_counted_ = true;
  bool needs_store_kv_ = false;
  const bool* is_replaced_ = nullptr;
};

// Part `part` of `parts` of a width, cut at the edges of FP8's blocks if there are enough of them.
Slice split_evenly(int width, int part, int parts);

}  // namespace forerun
