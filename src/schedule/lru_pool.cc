#include "schedule/lru_pool.h"

#include "base/check.h"

namespace forerun {

int LruPool::allocate() {
  FORERUN_CHECK(free() > 0);
  if (free() == idle()) evict();
  if (emptied_.empty()) return fresh_++;
  const int number = emptied_.back();
  emptied_.pop_back();
  return number;
}

std::int64_t LruPool::evict() {
  std::list<int>& fuller = idle_[idle_[kGeneral].size() > idle_[kDecoded].size() ? kGeneral : kDecoded];
  const std::int64_t prefix = cached_.extract(fuller.front()).mapped().prefix;
  emptied_.push_back(by_prefix_.extract(prefix).mapped());
  fuller.pop_front();
  return prefix;
}

int LruPool::share(std::int64_t prefix) {
  const int number = by_prefix_.at(prefix);
  Cached& cached = cached_.at(number);
  if (cached.users++ == 0) idle_[cached.queue].erase(cached.idle);
  return number;
}

void LruPool::set_prefix(int number, std::int64_t prefix) {
  if (by_prefix_.emplace(prefix, number).second) cached_.emplace(number, Cached{prefix, 1, kGeneral, {}});
}

void LruPool::release(int number, Queue queue) {
  const auto cached = cached_.find(number);
  if (cached == cached_.end()) {
    emptied_.push_back(number);
  } else if (--cached->second.users == 0) {
    cached->second.queue = queue;
    cached->second.idle = idle_[queue].insert(idle_[queue].end(), number);
  }
}

}  // namespace forerun
