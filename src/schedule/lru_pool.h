#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <unordered_map>

#include "schedule/block_pool.h"

namespace forerun {

// Hands out room for what only some blocks have beside their KV. One that has been given the name of a
// block's text keeps its contents when nobody uses it, until it is needed and is the oldest on the fuller of
// two shelves.
class LruPool {
 public:
  // So that a long answer does not push out all that its prompt has left.
  enum Shelf { kGeneral, kWithinAnswers };

  explicit LruPool(int capacity) : pool_(capacity) {}

  int free() const { return pool_.free() + static_cast<int>(idle_[0].size() + idle_[1].size()); }
  bool has(std::int64_t name) const { return by_name_.contains(name); }

  // These two add a user.
  int take();
  int share(std::int64_t name);

  // Unless another has that name.
  void give_name(int number, std::int64_t name);
  void release(int number, Shelf shelf = kGeneral);

 private:
  struct Named {
    std::int64_t name;
    int users;
    Shelf shelf;
    std::list<int>::iterator idle;
  };

  BlockPool pool_;
  std::unordered_map<std::int64_t, int> by_name_;
  std::unordered_map<int, Named> named_;
  std::array<std::list<int>, 2> idle_;  // oldest first
};

}  // namespace forerun
