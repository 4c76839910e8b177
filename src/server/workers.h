#pragma once

#include <functional>
#include <memory>

namespace boost::asio {
class thread_pool;  // NOLINT(readability-identifier-naming)
}

namespace forerun::server {

// A thread pool for work that would block the server's thread. The destructor drops tasks that have not
// begun.
class Workers {
 public:
  explicit Workers(int threads);
  ~Workers();

  void run(std::function<void()> task);

 private:
  std::unique_ptr<boost::asio::thread_pool> pool_;
};

}  // namespace forerun::server
