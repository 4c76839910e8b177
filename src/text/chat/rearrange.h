#pragma once

#include <span>
#include <string_view>

#include "text/reply/call_form.h"

// Rearranges a conversation that a chat template would refuse or partly drop, without losing any content. The
// messages must have passed normalize_messages().
namespace forerun {

// The positions at which a template renders system and developer messages.
struct SystemSupport {
  bool first = true;
  bool repeated = true;  // several at the start
  bool late = true;
  bool developer = true;  // it renders the developer role wherever it renders system messages
};

// Fits system messages to `support`: joins leading ones, and makes a late one a user message where it stands,
// which keeps the prefix cache valid.
void place_system_messages(Json& messages, SystemSupport support);

// The heading of a tool result that has been turned into a user message.
inline constexpr std::string_view kResultHeading = "The tool's result:\n";

// Appends each message's tool calls to its content, in `form`, for templates that would drop them.
void write_calls_as_text(Json& messages, const CallForm& form);
// Gives the calls and their results ids of IdForm::kNamed. Returns the number of calls.
int name_call_ids(Json& messages);
// Turns tool calls and results into text, for templates without tool roles. Returns whether there were any.
bool write_tools_as_text(Json& messages);
// Turns tool results that follow no call into user messages, for templates that would drop them.
// `users_may_interrupt` says that the template allows a user message between a call and its result.
void write_stray_results_as_text(Json& messages, bool users_may_interrupt);
// Replaces each image in a tool result with `markup`, for templates that would drop it.
void write_result_images_as(Json& messages, std::string_view markup);
// Fills in the optional fields of tool definitions, for templates that fail without them.
void complete_tools(Json& tools);

// Changes to try in order, the mildest first, after a template has raised an error. Each returns whether it
// changed anything.
using Repair = bool (*)(Json& messages);
std::span<const Repair> repairs();

}  // namespace forerun
