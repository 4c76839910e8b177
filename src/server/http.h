#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "server/body_budget.h"

namespace forerun::server {

using Headers = std::map<std::string, std::string>;

inline constexpr const char* kOutOfMemory =
    "there is too little free memory for this request; try again, or shorten it";

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  Headers headers;   // by their names in lower case
  std::string body;
  std::shared_ptr<BodyShare> share;  // outlives `body`, since the request keeps its images

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

struct Reply {
  int status = 200;
  std::string body;
  std::string type = "application/json";
  Headers headers;
};

class Connection;

// What a Connection asks of the application.
class Handler {
 public:
  virtual ~Handler() = default;

  virtual Headers common_headers(const HttpRequest& request) const = 0;
  // May answer a request from its headers alone, before the body is read.
  virtual std::optional<Reply> check_head(const HttpRequest& request) const = 0;
  virtual Reply refuse(const HttpRequest& request, int status, const std::string& why) const = 0;
  virtual void handle(HttpRequest request, std::shared_ptr<Connection> connection) = 0;
};

struct HttpLimits {
  std::size_t body_bytes;
  double idle_seconds;
  std::shared_ptr<BodyBudget> all_bodies;
};

// Whether a name in lower case, as in a Host header without its port, can only mean this machine.
bool is_loopback_name(const std::string& name);

// HTTP/1.1 on the one thread that calls run().
class HttpServer {
 public:
  // Listens at once. Port 0 takes a free one.
  HttpServer(const std::string& host, int port, HttpLimits limits);
  ~HttpServer();

  std::string url() const { return url_; }
  bool is_on_loopback() const { return is_on_loopback_; }
  // After SIGTERM or SIGINT, finishes the open requests and returns. A second signal kills the process.
  void run(Handler& handler, const std::function<void()>& on_ready, const std::function<void()>& on_signal);
  // Runs `task` on the server's thread. Any thread may call it. If the task throws, run() throws.
  void post(std::function<void()> task);

 private:
  struct Listener;

  std::unique_ptr<Listener> listener_;
  std::string url_;
  bool is_on_loopback_ = false;
};

}  // namespace forerun::server
