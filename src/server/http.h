#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace forerun::server {

using Headers = std::map<std::string, std::string>;

inline constexpr const char* kOutOfMemory =
    "there is too little free memory for this request; try again, or shorten it";

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  Headers headers;   // by their names in lower case
  std::string body;

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

struct Reply {
  int status = 200;
  std::string body;
  std::string type = "application/json";
  Headers headers;
};

// The reply channel of one HTTP request: either one Reply, or a body in pieces. No method blocks, and all do
// nothing once the client has disconnected.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void send(const Reply& reply) = 0;
  // Begins a stream of server-sent events, or else a JSON reply that is too large to hold at once.
  virtual void open_stream(bool has_events) = 0;
  virtual void stream(std::string_view piece) = 0;
  virtual void close_stream() = 0;
  // Closes the connection, so the client sees that the body is incomplete.
  virtual void cut() = 0;
  virtual bool is_closed() const = 0;
  // Whether the client is far behind in reading what was written.
  virtual bool is_congested() const = 0;
  // Calls `action` once, when the current congestion ends.
  virtual void when_drained(std::function<void()> action) = 0;
  // Calls `action` whenever a stream has been silent for some seconds.
  virtual void on_silence(std::function<void()> action) = 0;
  // Calls `action` if the client disconnects before the reply is complete, never from inside another method.
  virtual void on_hang_up(std::function<void()> action) = 0;
};

class Handler {
 public:
  virtual ~Handler() = default;

  virtual Headers common_headers(const HttpRequest& request) const = 0;
  // May answer a request from its headers alone, before the body is read.
  virtual std::optional<Reply> check_head(const HttpRequest& request) const = 0;
  virtual Reply refuse(const HttpRequest& request, int status, const std::string& why) const = 0;
  virtual void handle(HttpRequest request, std::shared_ptr<Channel> channel) = 0;
};

struct HttpLimits {
  std::size_t body_bytes;
  double idle_seconds;
};

// Whether a name in lower case, as in a Host header without its port, can only mean this machine.
bool is_loopback_name(const std::string& name);

// HTTP/1.1 on the one thread that calls run().
class HttpServer {
 public:
  // Listens at once. Port 0 takes a free one.
  HttpServer(const std::string& host, int port, HttpLimits limits);
  ~HttpServer();

  std::string url() const;
  bool is_on_loopback() const;
  // After SIGTERM or SIGINT, finishes the open requests and returns. A second signal kills the process.
  void run(Handler& handler, const std::function<void()>& on_ready, const std::function<void()>& on_signal);
  // Runs `task` on the server's thread. Any thread may call it. If the task throws, run() throws.
  void post(std::function<void()> task);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace forerun::server
