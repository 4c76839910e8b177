#pragma once

#include <string>

#include "base/notices.h"
#include "io/files.h"

namespace forerun {

// Flattens the content of a message or a tool result to text. It takes the forms of all the APIs: a string, a
// part, or a list of parts, which are joined by newlines.
//
// No part is refused, since it would stay in an agent's history and fail every later turn. A text document is
// inlined. An image or another file becomes a short note, and any other part is shown as its JSON.
std::string text_of_content(const Json& content, const Notify& notify);

// Whether any part is not plain text, such as a document or a search result, which the sender did not write.
bool holds_data(const Json& content);
// The key that marks a message for which holds_data() was true. ControlTokenMask removes it again.
inline constexpr const char* kHoldsData = "forerun_holds_data";

}  // namespace forerun
