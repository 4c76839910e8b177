#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/notices.h"
#include "io/files.h"

namespace forerun {

// Gives the text that stands for an image part: kImageMark, or a note.
using ReadImage = std::function<std::string(const Json& part)>;

// Flattens the content of a message or a tool result to text. It takes the forms of all the APIs: a string, a
// part, or a list of parts, whose texts are joined by newlines.
//
// No part is refused, since it would stay in an agent's history and fail every later turn. A text document is
// inlined. An image goes to `read_image`, if that is set. Any other file becomes a short note, and any other
// part is shown as its JSON.
std::string text_of_content(const Json& content, const Notify& notify, const ReadImage& read_image = {});

bool holds_image(const Json& content);
// Whether the base64 or URL of an image part at any depth of `value` matches.
bool any_image_source(const Json& value, const std::function<bool(std::string_view source)>& matches);
// Decodes a data URL or base64, and returns a link as it is; is_link() tells the results apart. The errors of
// this function and the next read well after a prefix such as "image 2: ".
std::string file_or_link(std::string_view source);
// The file_or_link() of an image part, or nullopt for the bare {"type": "image"}.
std::optional<std::string> image_file_of(const Json& part);

// Whether any part is not plain text, such as a document or a search result, which the sender did not write.
bool holds_data(const Json& content);
// The key that marks a message for which holds_data() was true. ControlTokenMask removes it again.
inline constexpr const char* kHoldsData = "forerun_holds_data";

}  // namespace forerun
