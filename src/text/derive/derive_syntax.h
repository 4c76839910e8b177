#pragma once

#include <memory>
#include <string>
#include <vector>

#include "text/chat_template.h"
#include "text/reply/syntax.h"

namespace forerun {

// Finds how a model writes reasoning, content and tool calls, by rendering probe turns with its template and
// reading off the marks. The parser then reads the probes back, and the syntax gets a note where it cannot.
// What the template does not write comes from the marks that its source mentions. `end_tokens` are the
// model's EOS tokens, as text.
std::shared_ptr<const Syntax> derive_syntax(const ChatTemplate& chat_template,
                                            const std::vector<std::string>& end_tokens);

}  // namespace forerun
