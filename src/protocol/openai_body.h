#pragma once

#include <string>
#include <vector>

#include "base/notices.h"
#include "forerun/request.h"
#include "io/fields.h"

namespace forerun {

// Reads the body of an OpenAI chat or text completion request. Fields that would change the answer and are
// not supported are refused.
Request read_openai_body(const Json& body, const SamplingParams& defaults);

std::vector<Token> read_token_ids(const Fields& fields, const char* key, const char* wanted);

// Names the body's first few fields that mean nothing to read_openai_body() or to OpenAI.
void tell_unknown_fields(const Json& body, const Notify& notify);

}  // namespace forerun
