#pragma once

#include <functional>
#include <string>
#include <vector>

#include "forerun/request.h"
#include "io/files.h"

namespace forerun {

Json speculation_json(const Stats& stats);

// Appends content or reasoning to an OpenAI message or delta.
void add_text(Json& message, ReplyPart::Kind kind, const std::string& text);

// An entry of an OpenAI message's tool_calls.
Json tool_call_json(const std::string& id, const std::string& name, const Json& arguments);

// Builds an OpenAI assistant message. `id_of` gives a tool call's id from its index, unless the completion
// has ids.
Json message_json(const Completion& completion, const std::function<std::string(int)>& id_of);

// Whether the output has complete tool calls and the model stopped by itself.
bool ends_with_calls(const Completion& completion);

}  // namespace forerun
