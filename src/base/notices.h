#pragma once

#include <functional>
#include <string>

namespace forerun {

// Tells the user of a choice that they might not expect.
using Notify = std::function<void(const std::string& message)>;

// For notices that requests cause, which may be of any number: it passes each on once, and only the first
// hundred. Threads may share it.
Notify each_once(Notify notify);

}  // namespace forerun
