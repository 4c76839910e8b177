#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace forerun {

// Tells the user of a choice that they might not expect.
using Notify = std::function<void(const std::string& message)>;

// For notices that requests cause, which may be of any number. It passes each on once, printable and of
// bounded length, and limits the rate of each kind of notice, so that a flood of one kind hides no other. A
// notice's kind is its first three words, up to any quote or digit: put a client's text after those. Threads
// may share it. `clock` gives seconds; the default is the steady clock.
Notify each_once(Notify notify, std::function<double()> clock = {});

// Escapes control characters, so that the text can neither forge a line of a log nor steer a terminal.
std::string printable(std::string_view text);

}  // namespace forerun
