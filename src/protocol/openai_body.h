#pragma once

#include <vector>

#include "base/notices.h"
#include "forerun/request.h"
#include "io/fields.h"

namespace forerun {

// Reads the body of an OpenAI chat or text completion request. Fields that would change the answer and are
// not supported are refused.
Request read_openai_body(const Json& body, const SamplingParams& defaults);

std::vector<Token> read_token_ids(const Fields& fields, const char* key, const char* wanted);

// Reports the first few fields that neither read_openai_body() nor OpenAI knows.
void report_unknown_fields(const Json& body, const Notify& notify);

}  // namespace forerun
