#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "backend/backend.h"

namespace forerun {

// Forwards every call to another back end, and shows each op to `observe` first.
class ObservedBackend final : public Backend {
 public:
  ObservedBackend(std::unique_ptr<Backend> inner, std::function<void(const Op&)> observe)
      : own_traits(inner->traits()), inner_(std::move(inner)), observe_(std::move(observe)) {}

  void enqueue(const Op& op) override {
    observe_(op);
    inner_->enqueue(op);
  }

  const BackendTraits& traits() const override { return own_traits; }
  std::unique_ptr<Ceilings> ceilings() override { return inner_->ceilings(); }
  std::unique_ptr<Meter> meter() override { return inner_->meter(); }
  std::size_t free_memory() const override { return inner_->free_memory(); }
  std::size_t total_memory() const override { return inner_->total_memory(); }
  std::size_t matmul_scratch_bytes() const override { return inner_->matmul_scratch_bytes(); }
  std::size_t packed_bytes(const WeightSource& source) const override { return inner_->packed_bytes(source); }
  Memory allocate(std::size_t bytes) override { return inner_->allocate(bytes); }
  Memory allocate_download_target(std::size_t bytes) override {
    return inner_->allocate_download_target(bytes);
  }
  std::unique_ptr<Weight> pack(const WeightSource& source) override { return inner_->pack(source); }
  HostWeights* host_weights() override { return inner_->host_weights(); }
  void upload(void* to, const void* from, std::size_t bytes) override { inner_->upload(to, from, bytes); }
  void download(void* to, const void* from, std::size_t bytes) override { inner_->download(to, from, bytes); }
  std::unique_ptr<Fence> make_fence() override { return inner_->make_fence(); }
  std::unique_ptr<DeviceTimer> make_timer() override { return inner_->make_timer(); }
  Graph capture(const std::function<void()>& enqueue_ops) override { return inner_->capture(enqueue_ops); }
  std::unique_ptr<Link> link(int rank, int size, Link& hosts) override {
    return inner_->link(rank, size, hosts);
  }
  int head_stride(Heads heads) const override { return inner_->head_stride(heads); }
  void check_mla(const MlaShape& shape) const override { inner_->check_mla(shape); }
  std::size_t attention_scratch_bytes(Heads heads, const AttentionSpace& space) const override {
    return inner_->attention_scratch_bytes(heads, space);
  }
  std::size_t sample_scratch_bytes(int vocabulary) const override {
    return inner_->sample_scratch_bytes(vocabulary);
  }
  void use_stream(void* handle, bool is_settled) override { inner_->use_stream(handle, is_settled); }

  BackendTraits own_traits;  // a test may change them

 private:
  std::unique_ptr<Backend> inner_;
  std::function<void(const Op&)> observe_;
};

}  // namespace forerun
