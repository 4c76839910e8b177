#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace forerun {

// A model's readers are all made before the first runs, and threads then call them for a few rows at a time.
// What a reader needs whole is thus loaded at its first call, and kept while it is one of the last two that
// some thread has used: a gate and its partner are read in turns. Nothing outlives the readers.
template <class T>
class OnDemand {
 public:
  using Getter = std::function<std::shared_ptr<const T>()>;

  Getter add(std::function<T()> load) {
    std::shared_ptr<Recent> recent = recent_.lock();
    if (!recent) recent_ = recent = std::make_shared<Recent>();
    return [recent, load = std::move(load), entry = std::make_shared<Entry>()] {
      const std::scoped_lock loading(entry->mutex);
      std::shared_ptr<const T> value = entry->value.lock();
      if (!value) entry->value = value = std::make_shared<const T>(load());
      const std::scoped_lock keeping(recent->mutex);
      auto& [last, before] = recent->of_thread[std::this_thread::get_id()];
      if (last != value) before = std::exchange(last, value);
      return value;
    };
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::weak_ptr<const T> value;
  };
  struct Recent {
    std::mutex mutex;
    std::map<std::thread::id, std::array<std::shared_ptr<const T>, 2>> of_thread;
  };

  std::weak_ptr<Recent> recent_;
};

}  // namespace forerun
