#pragma once

#include <string>

#include "base/notices.h"
#include "io/fields.h"

namespace forerun::server {

// text_of_content() of a field, which may be absent.
std::string text_of_parts(const Fields& owner, const char* key, const Notify& notify);

// Like text_of_parts(), but parts with an image among them stay parts, for the engine to read.
Json content_of(const Fields& owner, const char* key, const Notify& notify);

// Converts another API's tool, whose schema is under `schema_key`, to a chat completion's.
Json chat_tool(const Fields& tool, const char* schema_key);

// Adds a message. Leading system messages are merged, since templates accept only one. Their content must be
// a string.
void add_message(Json& messages, const std::string& role, Json content);

}  // namespace forerun::server
