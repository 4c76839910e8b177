#pragma once

#include <span>
#include <string_view>

#include "io/files.h"

// Rearranges a conversation that a chat template would refuse or cut. All that was said stays. The messages
// are those of normalize_messages().
namespace forerun {

// Where a template shows system and developer messages.
struct SystemSupport {
  bool first = true;
  bool repeated = true;  // several at the start
  bool late = true;
  bool developer = true;  // under that role, wherever it shows system messages
};

// Repeated ones are joined. A late one becomes a user message in its place, which keeps the prefix cache.
void place_system_messages(Json& messages, SystemSupport support);

// Begins a tool's result that has become a user's message.
inline constexpr std::string_view kResultHeading = "The tool's result:\n";

// For templates that know only users and assistants. Returns whether there were calls or results.
bool write_tools_as_text(Json& messages);
// For templates that show a result only after its call. With `users_may_interrupt`, the template allows
// a user's message between the two.
void write_stray_results_as_text(Json& messages, bool users_may_interrupt);
// For templates that raise an error for tools without the optional fields.
void complete_tools(Json& tools);

// For a template that has raised an error: changes to try one after the other, the mildest first. Each
// returns whether it has changed anything.
using Repair = bool (*)(Json& messages);
std::span<const Repair> repairs();

}  // namespace forerun
