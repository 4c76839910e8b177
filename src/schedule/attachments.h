#pragma once

#include <cstdint>
#include <list>
#include <unordered_map>

#include "schedule/block_pool.h"

namespace forerun {

// Hands out room for what only some blocks have beside their KV. One that has been given the name of a
// block's text keeps its contents when nobody uses it, until it is the oldest such and is needed.
class Attachments {
 public:
  explicit Attachments(int capacity) : pool_(capacity) {}

  int free() const { return pool_.free() + static_cast<int>(idle_.size()); }
  bool has(std::int64_t name) const { return by_name_.contains(name); }

  // These two add a user.
  int take();
  int share(std::int64_t name);

  // Unless another has that name.
  void give_name(int number, std::int64_t name);
  void release(int number);

 private:
  struct Named {
    std::int64_t name;
    int users;
    std::list<int>::iterator idle;
  };

  BlockPool pool_;
  std::unordered_map<std::int64_t, int> by_name_;
  std::unordered_map<int, Named> named_;
  std::list<int> idle_;  // oldest first
};

}  // namespace forerun
