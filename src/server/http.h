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

struct Call {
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

// The way back to the client of one call: either one reply, or a body in pieces. Nothing blocks, and all of
// it does nothing once the client is gone.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void send(const Reply& reply) = 0;
  // Begins a stream of server-sent events, or else a JSON reply that is too large to hold at once.
  virtual void open_stream(bool has_events) = 0;
  virtual void stream(std::string_view piece) = 0;
  virtual void close_stream() = 0;
  // Closes the connection, so that the client sees that the body is cut.
  virtual void cut() = 0;
  virtual bool is_closed() const = 0;
  // Whether much that was written waits for the client to read it.
  virtual bool is_congested() const = 0;
  // For a congested channel. It is called once, when that has ended.
  virtual void when_drained(std::function<void()> action) = 0;
  // It is called whenever a stream has been silent for some seconds.
  virtual void on_silence(std::function<void()> action) = 0;
  // It is called if the client goes before the answer is complete, and never from inside another method.
  virtual void on_hang_up(std::function<void()> action) = 0;
};

class Handler {
 public:
  virtual ~Handler() = default;

  virtual Headers common_headers(const Call& call) const = 0;
  // May answer a call before its body is read.
  virtual std::optional<Reply> screen(const Call& call) const = 0;
  virtual Reply refuse(const Call& call, int status, const std::string& why) const = 0;
  virtual void handle(Call call, std::shared_ptr<Channel> channel) = 0;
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
  // After SIGTERM or SIGINT it finishes the calls that have begun, and returns. A second signal kills.
  void run(Handler& handler, const std::function<void()>& on_ready, const std::function<void()>& on_signal);
  // From any thread. What the task throws, run() throws.
  void post(std::function<void()> task);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace forerun::server
