#pragma once

#include <optional>

#include "forerun/request.h"
#include "io/fields.h"

namespace forerun {

// Reads OpenAI's response_format, or the equivalent fields of vLLM and llama.cpp.
std::optional<Grammar> read_grammar(const Fields& body);

}  // namespace forerun
