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

LruPool::Entry LruPool::cool() {
  std::list<int>& fuller = idle_[idle_[kGeneral].size() > idle_[kDecoded].size() ? kGeneral : kDecoded];
  const int number = fuller.front();
  idle_[kCooled].splice(idle_[kCooled].end(), fuller, fuller.begin());
  Cached& cached = cached_.at(number);
  cached.queue = kCooled;
  return {cached.prefix, number};
}

LruPool::Entry LruPool::evict() {
  if (idle_[kCooled].empty()) cool();
  const int number = idle_[kCooled].front();
  const Prefix prefix = cached_.at(number).prefix;
  idle_[kCooled].pop_front();
  clear_prefix(number);
  emptied_.push_back(number);
  return {prefix, number};
}

int LruPool::share(const Prefix& prefix) {
  const int number = number_of(prefix);
  Cached& cached = cached_.at(number);
  if (cached.users++ == 0) idle_[cached.queue].erase(cached.idle);
  return number;
}

bool LruPool::set_prefix(int number, const Prefix& prefix) {
  const bool is_new = by_prefix_.emplace(prefix, number).second;
  if (is_new) cached_.emplace(number, Cached{prefix, 1, kGeneral, {}});
  return is_new;
}

void LruPool::release(int number, Queue queue, bool keeps) {
  if (const auto cached = cached_.find(number); cached != cached_.end()) {
    if (--cached->second.users > 0) return;
    if (keeps) {
      cached->second.queue = queue;
      cached->second.idle = idle_[queue].insert(idle_[queue].end(), number);
      return;
    }
    clear_prefix(number);
  }
  emptied_.push_back(number);
}

}  // namespace forerun
