#pragma once

#include <vector>

namespace forerun {

// Hands out the numbers below a capacity, used ones before fresh ones, so that memory which was never needed
// is never touched.
class BlockPool {
 public:
  explicit BlockPool(int capacity) : capacity_(capacity) {}

  int free() const { return capacity_ - fresh_ + static_cast<int>(returned_.size()); }

  int take() {
    if (returned_.empty()) return fresh_++;
    const int number = returned_.back();
    returned_.pop_back();
    return number;
  }

  void give_back(int number) { returned_.push_back(number); }

 private:
  int capacity_;
  int fresh_ = 0;
  std::vector<int> returned_;
};

}  // namespace forerun
