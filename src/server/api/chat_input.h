#pragma once

#include <string>

#include "base/notices.h"
#include "io/fields.h"

namespace forerun::server {

// text_of_content() of a field, which may be absent.
std::string text_of_parts(const Fields& owner, const char* key, const Notify& notify);

// An entry of a chat's tools, from an object with name, description, strict and the schema under
// `schema_key`.
Json chat_tool(const Fields& tool, const char* schema_key);

// Adds a message. Leading system messages become one, since templates take no more.
void add_message(Json& messages, const std::string& role, std::string content);

}  // namespace forerun::server
