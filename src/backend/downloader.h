#pragma once

#include <span>

#include "backend/backend.h"

namespace forerun {

// Synchronous copies to the host, which wait for all earlier ops. A result is valid until the next call.
class Downloader {
 public:
  explicit Downloader(Backend& backend) : backend_(backend), arrived_(backend.make_fence()) {}

  void* fetch(const void* device, std::size_t bytes) {
    if (bytes > capacity_) {
      capacity_ = 2 * bytes;
      target_ = backend_.allocate_download_target(capacity_);
    }
    if (bytes > 0) backend_.download(target_.get(), device, bytes);
    arrived_->record();
    arrived_->wait();
    return target_.get();
  }

  template <class T>
  std::span<T> fetch(DeviceSpan<T> values) {
    return {static_cast<T*>(fetch(values.data, sizeof(T) * values.size)),
            static_cast<std::size_t>(values.size)};
  }

 private:
  Backend& backend_;
  std::unique_ptr<Fence> arrived_;
  Memory target_;
  std::size_t capacity_ = 0;
};

}  // namespace forerun
