#pragma once

#include <exception>
#include <string>
#include <utility>

#include "forerun/error.h"
#include "forerun/request.h"
#include "io/files.h"
#include "server/http.h"

namespace forerun::server {

// An error as a client gets it.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, const char* code = nullptr)
      : Error(message), status_(status), code_(code) {}
  // An Error is the client's fault, and anything else the server's.
  static ApiError of(const std::exception& error);
  static ApiError of(const Completion& failed);

  Json for_openai() const;
  Json for_anthropic() const;
  // In the shape of the API that the call belongs to.
  Reply reply_to(const Call& call) const;

 private:
  int status_;
  const char* code_;
};

}  // namespace forerun::server
