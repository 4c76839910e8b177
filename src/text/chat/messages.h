#pragma once

#include "base/notices.h"
#include "io/files.h"

namespace forerun {

// Checks messages as OpenAI's clients send them, and rewrites them as chat templates expect them: the content
// is a string, and a tool call has a function with a name and an object of arguments.
void normalize_messages(Json& messages, const Notify& notify);

}  // namespace forerun
