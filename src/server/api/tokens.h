#pragma once

#include "server/api/api_request.h"

namespace forerun::server {

// The first two take vLLM's fields and llama.cpp's, and answer with both.
std::string tokenize(Json body, const Served& served);
std::string detokenize(Json body, const Served& served);
// Of an Anthropic message.
std::string count_tokens(Json body, const Served& served);

}  // namespace forerun::server
