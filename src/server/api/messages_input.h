#pragma once

#include "server/api/api_request.h"

namespace forerun::server {

// The chat completion that the body of an Anthropic message asks for. Fields of neither API pass through.
Json chat_of_message(Json body, const Notify& notify);

}  // namespace forerun::server
