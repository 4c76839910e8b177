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

class HttpServer::Listener {
 public:
  using Tcp = boost::asio::ip::tcp;

  Listener(const std::string& host, int port, HttpLimits limits) : limits_(limits) {
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    try {
      acceptor_ = Tcp::acceptor(context, *Tcp::resolver(context).resolve(host, std::to_string(port)).begin());
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {} port {}: {}; change --host or --port", host, port, error.code().message());
    }
    const Tcp::endpoint own = acceptor_.local_endpoint();
    is_on_loopback = own.address().is_loopback();
    const std::string address = own.address().to_string();
    url = fmt::format("http://{}:{}", own.address().is_v6() ? '[' + address + ']' : address, own.port());
  }

  void run(Handler& handler, const std::function<void()>& on_ready, const std::function<void()>& on_signal) {
    handler_ = &handler;
    boost::asio::signal_set signals(context, SIGTERM, SIGINT);
    signals.async_wait([&](boost::system::error_code, int) {
      signals.clear();
      acceptor_.close();
      for (const auto& connection : connections_) connection->drain();
      on_signal();
    });
    on_ready();
    tick();
    context.run();
  }

  boost::asio::io_context context{1};
  std::string url;
  bool is_on_loopback = false;

 private:
  // After a failure, such as too many open files, the next tick tries again.
  void accept() {
    is_accepting_ = true;
    acceptor_.async_accept([this](boost::system::error_code error, Tcp::socket socket) {
      is_accepting_ = false;
      if (error || !acceptor_.is_open()) return;
      connections_.emplace_back(std::make_shared<Connection>(std::move(socket), *handler_, limits_))->read();
      accept();
    });
  }

  void tick() {
    for (const auto& connection : connections_) connection->tick();
    std::erase_if(connections_, [](const auto& connection) { return connection->is_closed(); });
    if (!acceptor_.is_open() && connections_.empty()) return context.stop();
    if (acceptor_.is_open() && !is_accepting_) accept();
    timer_.expires_after(std::chrono::milliseconds(100));
    timer_.async_wait([this](boost::system::error_code) { tick(); });
  }

  HttpLimits limits_;
  Handler* handler_ = nullptr;
  Tcp::acceptor acceptor_{context};
  boost::asio::steady_timer timer_{context};
  std::vector<std::shared_ptr<Connection>> connections_;
  bool is_accepting_ = false;
};

HttpServer::HttpServer(const std::string& host, int port, HttpLimits limits)
    : listener_(std::make_unique<Listener>(host, port, limits)) {}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const { return listener_->url; }

bool HttpServer::is_on_loopback() const { return listener_->is_on_loopback; }

void HttpServer::run(Handler& handler, const std::function<void()>& on_ready,
                     const std::function<void()>& on_signal) {
  listener_->run(handler, on_ready, on_signal);
}

void HttpServer::post(std::function<void()> task) { boost::asio::post(listener_->context, std::move(task)); }

}  // namespace forerun::server
