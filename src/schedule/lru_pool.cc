#include "schedule/lru_pool.h"

#include "base/check.h"

namespace forerun {

int LruPool::take() {
  FORERUN_CHECK(free() > 0);
  if (pool_.free() > 0) return pool_.take();
  std::list<int>& fuller =
      idle_[idle_[kGeneral].size() > idle_[kWithinAnswers].size() ? kGeneral : kWithinAnswers];
  const int number = fuller.front();
  fuller.pop_front();
  by_name_.erase(named_.extract(number).mapped().name);
  return number;
}

int LruPool::share(std::int64_t name) {
  const int number = by_name_.at(name);
  Named& named = named_.at(number);
  if (named.users++ == 0) idle_[named.shelf].erase(named.idle);
  return number;
}

void LruPool::give_name(int number, std::int64_t name) {
  if (by_name_.emplace(name, number).second) named_.emplace(number, Named{name, 1, kGeneral, {}});
}

void LruPool::release(int number, Shelf shelf) {
  const auto named = named_.find(number);
  if (named == named_.end()) {
    pool_.give_back(number);
  } else if (--named->second.users == 0) {
    named->second.shelf = shelf;
    named->second.idle = idle_[shelf].insert(idle_[shelf].end(), number);
  }
}

}  // namespace forerun
