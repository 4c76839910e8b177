#include "server/http.h"

#include <sys/resource.h>

#include "server/connection.h"
// clang-format off
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
// clang-format on
#include <vector>

#include "base/fail.h"

namespace forerun::server {

bool is_loopback_name(const std::string& name) {
  boost::system::error_code no_address;
  const auto address = boost::asio::ip::make_address(name, no_address);
  return no_address ? name == "localhost" || name.ends_with(".localhost") : address.is_loopback();
}

struct HttpServer::Listener {
  // After a failure, such as too many open files, the next tick tries again.
  void accept() {
    is_accepting = true;
    acceptor.async_accept([this](boost::system::error_code error, boost::asio::ip::tcp::socket socket) {
      is_accepting = false;
      if (error || !acceptor.is_open()) return;
      connections.emplace_back(std::make_shared<Connection>(std::move(socket), *handler, limits))->read();
      accept();
    });
  }

  void tick() {
    for (const auto& connection : connections) connection->tick();
    std::erase_if(connections, [](const auto& connection) { return connection->is_closed(); });
    if (!acceptor.is_open() && connections.empty()) return context.stop();
    if (acceptor.is_open() && !is_accepting) accept();
    timer.expires_after(std::chrono::milliseconds(100));
    timer.async_wait([this](boost::system::error_code) { tick(); });
  }

  HttpLimits limits;
  Handler* handler = nullptr;
  boost::asio::io_context context{1};
  boost::asio::ip::tcp::acceptor acceptor{context};
  boost::asio::steady_timer timer{context};
  std::vector<std::shared_ptr<Connection>> connections;
  bool is_accepting = false;
};

HttpServer::HttpServer(const std::string& host, int port, HttpLimits limits)
    : listener_(new Listener{std::move(limits)}) {
  using Tcp = boost::asio::ip::tcp;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  try {
    const auto endpoints = Tcp::resolver(listener_->context).resolve(host, std::to_string(port));
    listener_->acceptor = Tcp::acceptor(listener_->context, *endpoints.begin());
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on {} port {}: {}; change --host or --port", host, port, error.code().message());
  }
  const Tcp::endpoint own = listener_->acceptor.local_endpoint();
  is_on_loopback_ = own.address().is_loopback();
  const std::string address = own.address().to_string();
  url_ = fmt::format("http://{}:{}", own.address().is_v6() ? '[' + address + ']' : address, own.port());
}

HttpServer::~HttpServer() = default;

void HttpServer::run(Handler& handler, const std::function<void()>& on_ready,
                     const std::function<void()>& on_signal) {
  listener_->handler = &handler;
  boost::asio::signal_set signals(listener_->context, SIGTERM, SIGINT);
  signals.async_wait([&](boost::system::error_code, int) {
    signals.clear();
    listener_->acceptor.close();
    for (const auto& connection : listener_->connections) connection->drain();
    on_signal();
  });
  on_ready();
  listener_->tick();
  listener_->context.run();
}

void HttpServer::post(std::function<void()> task) { boost::asio::post(listener_->context, std::move(task)); }

}  // namespace forerun::server
