#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/notices.h"
#include "io/files.h"

namespace forerun {

// Takes the file or the link of a conversation's next image, or nullopt if the part is a bare
// {"type": "image"}. It throws an Error to refuse the image.
using AddImage = std::function<void(std::optional<std::string> file)>;

// Checks messages as OpenAI's clients send them, and rewrites them as chat templates expect them: the content
// is a string, and a tool call has a function with a name and an object of arguments. With `add_image`, an
// image leaves a kImageMark in the content; without, a note.
void normalize_messages(Json& messages, const Notify& notify, const AddImage& add_image = {});

}  // namespace forerun
