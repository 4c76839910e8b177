#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

namespace forerun::server {

// Counts the body bytes of all open requests, from the first byte that arrives until the answer ends.
struct BodyBudget {
  const std::size_t limit;
  std::atomic<std::size_t> used = 0;
};

// One request's part of a BodyBudget. The server's thread grows it, and any thread may destroy it.
class BodyShare {
 public:
  explicit BodyShare(std::shared_ptr<BodyBudget> budget) : budget_(std::move(budget)) {}
  BodyShare(const BodyShare&) = delete;
  BodyShare& operator=(const BodyShare&) = delete;
  ~BodyShare() { budget_->used -= bytes_; }

  // False if the body needs over half of the remaining budget. So large bodies never shut out small ones.
  bool grow_to(std::size_t bytes) {
    const std::size_t used = budget_->used += bytes - bytes_;
    bytes_ = bytes;
    return used + bytes <= budget_->limit;
  }

 private:
  std::shared_ptr<BodyBudget> budget_;
  std::size_t bytes_ = 0;
};

}  // namespace forerun::server
