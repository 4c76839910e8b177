#pragma once

#include <functional>
#include <string>
#include <vector>

#include "forerun/request.h"
#include "io/files.h"

namespace forerun {

// The counts of rounds and drafts.
Json speculation_json(const Stats& stats);

// Appends content or reasoning to an OpenAI message or delta.
void add_text(Json& message, ReplyPart::Kind kind, const std::string& text);

// As an OpenAI message. `id_of` names each tool call, by its index.
Json message_json(const std::vector<ReplyPart>& parts, const std::function<std::string(int)>& id_of);

// Whether the model has made whole calls and has stopped by itself.
bool ends_with_calls(const Completion& completion);

}  // namespace forerun
