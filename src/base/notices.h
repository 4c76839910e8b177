#pragma once

#include <functional>
#include <string>

namespace forerun {

// Tells the user of a choice that they might not expect.
using Notify = std::function<void(const std::string& message)>;

}  // namespace forerun
