#pragma once

#include "server/api/order.h"

namespace forerun::server {

// The first two take vLLM's fields and llama.cpp's, and answer with both.
Json tokenize(Json body, const Served& served);
Json detokenize(Json body, const Served& served);
// Of an Anthropic message.
Json count_tokens(Json body, const Served& served);

}  // namespace forerun::server
