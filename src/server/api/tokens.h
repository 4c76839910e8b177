#pragma once

#include "server/api/api_request.h"

namespace forerun::server {

// tokenize() and detokenize() accept the fields of vLLM and of llama.cpp, and answer with both.
std::string tokenize(Json body, const ServedModel& served);
std::string detokenize(Json body, const ServedModel& served);
// Counts the prompt tokens of an Anthropic Messages body.
std::string count_tokens(Json body, const ServedModel& served);

}  // namespace forerun::server
