#include "server/workers.h"

#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

namespace forerun::server {

Workers::Workers(int threads) : pool_(std::make_unique<boost::asio::thread_pool>(threads)) {}

Workers::~Workers() = default;

void Workers::run(std::function<void()> task) { boost::asio::post(*pool_, std::move(task)); }

}  // namespace forerun::server
