#include "schedule/attachments.h"

#include "base/check.h"

namespace forerun {

int Attachments::take() {
  FORERUN_CHECK(free() > 0);
  if (pool_.free() > 0) return pool_.take();
  const int number = idle_.front();
  idle_.pop_front();
  by_name_.erase(named_.extract(number).mapped().name);
  return number;
}

int Attachments::share(std::int64_t name) {
  const int number = by_name_.at(name);
  Named& named = named_.at(number);
  if (named.users++ == 0) idle_.erase(named.idle);
  return number;
}

void Attachments::give_name(int number, std::int64_t name) {
  if (by_name_.emplace(name, number).second) named_.emplace(number, Named{name, 1, {}});
}

void Attachments::release(int number) {
  const auto named = named_.find(number);
  if (named == named_.end()) {
    pool_.give_back(number);
  } else if (--named->second.users == 0) {
    named->second.idle = idle_.insert(idle_.end(), number);
  }
}

}  // namespace forerun
