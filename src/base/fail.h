#pragma once

#include <fmt/core.h>

#include <utility>

#include "forerun/error.h"

namespace forerun {

// Throws Error for bad input. The message should name the thing, its value and the fix.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace forerun
