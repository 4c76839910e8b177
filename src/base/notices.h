#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace forerun {

// Tells the user of a choice that they might not expect.
using Notify = std::function<void(const std::string& message)>;

// Wraps `notify` for notices that requests can trigger without limit. Each is passed on once, escaped and
// truncated. Each kind is rate-limited separately, so a flood of one kind hides no other. A notice's kind is
// its first three words, up to any quote or digit: put a client's text after those. Thread-safe. `clock`
// returns seconds and defaults to the steady clock.
Notify each_once(Notify notify, std::function<double()> clock = {});

// Escapes control characters, so that the text cannot forge a log line or control a terminal.
std::string printable(std::string_view text);

}  // namespace forerun
