#pragma once

#include <map>
#include <string>

#include "server/api/api_request.h"

namespace forerun::server {

// The model sees every tool as a function. A custom one has a single string argument, `input`.
struct ToolOrigin {
  bool is_custom = false;
  std::string group;  // its namespace
  std::string name;
};
using ToolOrigins = std::map<std::string, ToolOrigin>;  // by the names that the model sees

// Converts a Responses body to a chat completion body. Fields of neither API pass through.
Json chat_of_response(Json body, const Notify& notify, ToolOrigins& origins);

}  // namespace forerun::server
