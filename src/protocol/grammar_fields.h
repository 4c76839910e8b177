#pragma once

#include <optional>

#include "forerun/request.h"
#include "io/fields.h"

namespace forerun {

// From OpenAI's response_format, or from the fields that vLLM and llama.cpp have for the same.
std::optional<Grammar> read_grammar(const Fields& body);

}  // namespace forerun
