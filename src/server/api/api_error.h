#pragma once

#include <exception>
#include <string>

#include "forerun/error.h"
#include "forerun/request.h"
#include "io/files.h"
#include "server/http.h"

namespace forerun::server {

// An error with its HTTP status, for a client.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, const char* code = nullptr)
      : Error(message), status_(status), code_(code) {}
  // Maps an Error to a client error, and any other exception to a server error.
  static ApiError of(const std::exception& error);
  static ApiError of(const Completion& failed);

  Json for_openai() const;
  Json for_anthropic() const;
  // Formats the error for the API that `request` belongs to.
  Reply reply_to(const HttpRequest& request) const;

 private:
  int status_;
  const char* code_;
};

}  // namespace forerun::server
