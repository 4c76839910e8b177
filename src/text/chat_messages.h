#pragma once

#include "io/files.h"

namespace forerun {

// Checks messages as OpenAI's clients send them, and rewrites them as chat templates expect them: content is
// a string, a tool call's arguments are parsed, and `developer` is `system` unless `keep_developer`.
void adapt_messages(Json& messages, bool keep_developer);

}  // namespace forerun
