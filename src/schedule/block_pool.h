#pragma once

#include <vector>

namespace forerun {

// A free list of the indices below a capacity. It prefers released indices to fresh ones, so memory that was
// never needed is never touched.
class BlockPool {
 public:
  explicit BlockPool(int capacity) : capacity_(capacity) {}

  int free() const { return capacity_ - fresh_ + static_cast<int>(returned_.size()); }

  int allocate() {
    if (returned_.empty()) return fresh_++;
    const int number = returned_.back();
    returned_.pop_back();
    return number;
  }

  void release(int number) { returned_.push_back(number); }

 private:
  int capacity_;
  int fresh_ = 0;
  std::vector<int> returned_;
};

}  // namespace forerun
