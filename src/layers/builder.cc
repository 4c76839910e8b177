#include "layers/builder.h"

#include <algorithm>

namespace forerun {

Slice split_evenly(int width, int part, int parts) {
  const int unit = width >= kFp8Inputs * parts ? kFp8Inputs : 1;
  const auto edge = [&](int index) { return index == parts ? width : width / unit * index / parts * unit; };
  return {edge(part), edge(part + 1) - edge(part), width};
}

Builder Builder::operator/(std::string_view module) const {
  Builder inner = *this;
  if (!module.empty()) inner.prefix_.append(module).append(module.ends_with('.') ? "" : ".");
  return inner;
}

Builder Builder::layer(int index) const {
  Builder inner = *this / "model.layers" / index;
  inner.layer_ = index;
  stats().layers.push_back({.reads_from = index});
  return inner;
}

Builder Builder::uncounted() const {
  Builder copy = *this;
  copy.is_counted_ = false;
  return copy;
}

Builder Builder::with_store_kv() const {
  Builder copy = *this;
  copy.needs_store_kv_ = true;
  return copy;
}

Builder Builder::skipped_if(const bool& is_replaced) const {
  Builder copy = *this;
  copy.is_replaced_ = &is_replaced;
  return copy;
}

void Builder::on_load(std::function<void(WeightLoader&)> load) const {
  stack_->loads_.emplace_back(
      [is_replaced = is_replaced_, layer = layer_, load = std::move(load)](WeightLoader& loader) {
        loader.enter_layer(layer);
        if (is_replaced == nullptr || !*is_replaced) load(loader);
      });
}

void Builder::count_parameters(std::int64_t parameters) const {
  if (layer_ >= 0) stats().layers.back().parameters += parameters;
}

void Builder::reads_layer(int index) const {
  if (layer_ >= 0) stats().layers.back().reads_from = std::min(stats().layers.back().reads_from, index);
}

void Builder::count_dense(const WeightPtr& weight, std::int64_t parameters) const {
  count_parameters(parameters);
  if (!is_counted_) return;
  stack_->dense_weights_.push_back(&weight);
  stats().dense_parameters += parameters;
}

const WeightPtr* Builder::share_embedding(const std::string& name, const WeightPtr& own) const {
  stack_->embeddings_[name] = &own;
  return options().original != nullptr ? options().original->embeddings_.at(name) : nullptr;
}

Slice Builder::split_heads(int heads, std::string_view what) const {
  const int tp = options().layout.tp;
  if (heads % tp != 0)
    refuse_layout(fmt::format("--tp {} does not divide the model's {} {}", tp, heads, what));
  return {heads * (options().rank % tp) / tp, std::max(heads / tp, 1), heads};
}

Slice Builder::split_kv_heads(int heads, std::string_view what) const {
  const int tp = options().layout.tp;
  if (heads % tp != 0 && tp % heads != 0)
    refuse_layout(
        fmt::format("--tp {} neither divides the model's {} {} nor is a multiple of them", tp, heads, what));
  return {heads * (options().rank % tp) / tp, std::max(heads / tp, 1), heads};
}

Slice Builder::split_width(int width) const {
  const int tp = options().layout.tp;
  if (width < tp) refuse_layout(fmt::format("the model is too narrow for --tp {}", tp));
  return split_evenly(width, options().rank % tp, tp);
}

void Builder::refuse_layout(std::string why) const {
  if (!stack_->layout_error_) stack_->layout_error_ = std::move(why);
}

int Builder::rope(Rope rope) const {
  if (!rope.long_frequencies.empty() && options().context.value_or(rope.max_length) > rope.short_length)
    rope.frequencies = rope.long_frequencies;
  auto& ropes = stack_->ropes_;
  const auto index = std::ranges::find(ropes, rope, &LayerStack::RopeTable::rope) - ropes.begin();
  if (index == std::ssize(ropes)) ropes.push_back({rope});
  return static_cast<int>(index);
}

int Builder::window(int configured) const {
  const int most = options().max_window.value_or(configured);
  return configured == 0 ? most : std::min(configured, most);
}

int Builder::add_scratch(LayerStack::ScratchMaker maker) const {
  auto& all = stack_->scratch_;
  const auto index = std::ranges::find(all, maker.key, &LayerStack::ScratchMaker::key) - all.begin();
  if (index == std::ssize(all)) all.push_back(std::move(maker));
  return static_cast<int>(index);
}

Scratch<Matrix> Builder::f32(std::string_view name, int cols) const {
  return scratch(fmt::format("{} f32 {}", name, cols),
                 [cols](const ScratchAllocator& a) { return a.f32(cols); });
}

Scratch<Matrix> Builder::activations(std::string_view name, int cols) const {
  return scratch(fmt::format("{} {}", name, cols),
                 [cols](const ScratchAllocator& a) { return a.activations(cols); });
}

}  // namespace forerun
