#include "base/notices.h"

#include <memory>
#include <mutex>
#include <set>
#include <utility>

namespace forerun {

Notify each_once(Notify notify) {
  constexpr std::size_t kMostNotices = 100;
  return [notify = std::move(notify), mutex = std::make_shared<std::mutex>(),
          told = std::make_shared<std::set<std::string>>()](const std::string& notice) {
    const std::scoped_lock lock(*mutex);
    if (told->size() < kMostNotices && told->insert(notice).second) notify(notice);
  };
}

}  // namespace forerun
