#pragma once

#include <string>

#include "base/notices.h"
#include "io/files.h"

namespace forerun {

// The text of a message's or a tool result's content, in the forms of any of the APIs: a string, a part, or a
// list of parts, which are joined by newlines.
//
// No part is refused, since it would stay in an agent's history and fail every later turn. A document in text
// is read. An image or another file becomes a short note, and any other part is shown as its JSON.
std::string text_of_content(const Json& content, const Notify& notify);

// Whether any part is more than text, such as a document or a search result, which its sender did not write.
bool holds_data(const Json& content);
// Marks a message whose content came from such parts. ClientText takes it out again.
inline constexpr const char* kHoldsData = "forerun_holds_data";

}  // namespace forerun
