#pragma once

#include <cstdint>

#include "server/request_handler.h"
#include "server/serve.h"

namespace forerun::server {

// Decides who may call what, and answers what needs no work.
class Routes final : public Handler {
 public:
  Routes(RequestHandler& exchanges, const Served& served, const ServeOptions& options, bool is_on_loopback);

  Headers common_headers(const Call& call) const override;
  std::optional<Reply> screen(const Call& call) const override;
  Reply refuse(const Call& call, int status, const std::string& why) const override;
  void handle(Call call, std::shared_ptr<Channel> channel) override;

 private:
  std::optional<int> key_of(const Call& call) const;  // its place among the server's; 0 if that has none
  bool allows_host(const Call& call) const;
  Reply get(const Call& call) const;
  Json describe(const std::string& name) const;

  RequestHandler& handler_;
  const Served& served_;
  const ServeOptions& options_;
  bool checks_host_;
  std::int64_t started_;
};

}  // namespace forerun::server
