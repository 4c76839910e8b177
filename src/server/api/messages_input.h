#pragma once

#include "server/api/api_request.h"

namespace forerun::server {

// Converts an Anthropic Messages body to a chat completion body. Fields of neither API pass through.
Json chat_of_message(Json body, const Notify& notify);

}  // namespace forerun::server
