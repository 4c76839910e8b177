#include "server/api/api_error.h"

#include <map>
#include <nlohmann/json.hpp>

namespace forerun::server {

ApiError ApiError::of(const std::exception& error) {
  if (const auto* api_error = dynamic_cast<const ApiError*>(&error)) return *api_error;
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return {503, kOutOfMemory};
  if (dynamic_cast<const PromptTooLong*>(&error) != nullptr)
    return {400, error.what(), "context_length_exceeded"};
  return {dynamic_cast<const Error*>(&error) != nullptr ? 400 : 500, error.what()};
}

ApiError ApiError::of(const Completion& failed) {
  return {failed.blames_request ? 400 : failed.is_out_of_memory ? 503 : 500, failed.error};
}

Json ApiError::for_openai() const {
  const char* type = status_ >= 500   ? "server_error"
                     : status_ == 429 ? "rate_limit_error"
                                      : "invalid_request_error";
  return {
      {"error",
       {{"message", what()}, {"type", type}, {"param", nullptr}, {"code", code_ ? Json(code_) : Json()}}}};
}

Json ApiError::for_anthropic() const {
  static const std::map<int, const char*> types{{401, "authentication_error"},
                                                {403, "permission_error"},
                                                {404, "not_found_error"},
                                                {413, "request_too_large"},
                                                {429, "rate_limit_error"},
                                                {500, "api_error"},
                                                {503, "api_error"}};
  const char* type = types.contains(status_) ? types.at(status_) : "invalid_request_error";
  return {{"type", "error"}, {"error", {{"type", type}, {"message", what()}}}};
}

Reply ApiError::reply_to(const HttpRequest& request) const {
  const bool is_anthropic =
      request.path.starts_with("/v1/messages") || request.headers.contains("anthropic-version");
  Reply reply{status_, dump_json(is_anthropic ? for_anthropic() : for_openai())};
  if (status_ == 401) reply.headers["WWW-Authenticate"] = "Bearer";
  if (status_ == 429) reply.headers["Retry-After"] = "1";
  return reply;
}

}  // namespace forerun::server
