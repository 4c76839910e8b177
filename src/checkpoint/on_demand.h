#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace forerun {

// Lazily loads data that a row reader needs whole, such as a transposed matrix. All of a model's readers
// exist at once, so their data cannot all stay in memory. Each thread keeps the last two values that it used,
// since it alternates between a gate and an up projection. Everything is freed with the last getter.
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
