#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"

namespace forerun {

constexpr int kMaxSchemaDepth = 32;

void check_regex(std::string_view text);

// Spells out what XGrammar would read otherwise than JSON Schema means it, and adds to `gaps` what it would
// pass over without a word.
Json adapt_schema(Json schema, std::vector<std::string>& gaps);

}  // namespace forerun
