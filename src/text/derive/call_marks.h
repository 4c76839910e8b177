#pragma once

#include <optional>
#include <string_view>

#include "text/reply/call_form.h"

namespace forerun {

// Reads the marks off a template's text for one or two probe calls with simple arguments (see probes.h). The
// text must hold nothing else: no prompt, reasoning or end token. Nullopt if it fits no CallForm.
std::optional<CallForm> derive_call_form(std::string_view text);

}  // namespace forerun
