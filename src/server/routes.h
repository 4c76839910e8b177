#pragma once

#include <cstdint>

#include "server/request_handler.h"
#include "server/serve.h"

namespace forerun::server {

// Checks hosts, origins and API keys, routes requests, and answers the GET routes itself.
class Routes final : public Handler {
 public:
  Routes(RequestHandler& handler, const ServedModel& served, const ServeOptions& options,
         bool is_on_loopback);

  Headers common_headers(const HttpRequest& request) const override;
  std::optional<Reply> check_head(const HttpRequest& request) const override;
  Reply refuse(const HttpRequest& request, int status, const std::string& why) const override;
  void handle(HttpRequest request, std::shared_ptr<Connection> connection) override;

 private:
  std::optional<std::string> key_of(const HttpRequest& request) const;  // empty if the server has no keys
  bool allows_host(const HttpRequest& request) const;
  Reply get(const HttpRequest& request) const;
  Json describe(const std::string& name) const;

  RequestHandler& handler_;
  const ServedModel& served_;
  const ServeOptions& options_;
  bool checks_host_;
  std::int64_t started_;
};

}  // namespace forerun::server
