#pragma once

#include <fmt/core.h>

#include <type_traits>

#include "base/option_error.h"

namespace forerun {

template <class T>
const auto& spelled_with(std::string OptionText::* spelling, const T& value) {
  if constexpr (std::is_same_v<T, OptionText>) {
    return value.*spelling;
  } else {
    return value;
  }
}

// A format string in which an OptionText argument counts as a string.
template <class... Args>
using OptionFormat =
    fmt::format_string<std::conditional_t<std::is_same_v<Args, OptionText>, std::string, Args>...>;

// Like fmt::format(). Options are recognized in `format` and in OptionText arguments, and never in other
// arguments, which may be the user's input.
template <class... Args>
OptionText option_text(OptionFormat<Args...> format, const Args&... args) {
  const fmt::string_view view = format;
  OptionText text(std::string_view(view.data(), view.size()));
  for (const auto spelling : {&OptionText::with_flags, &OptionText::with_arguments})
    text.*spelling = fmt::vformat(text.*spelling, fmt::make_format_args(spelled_with(spelling, args)...));
  return text;
}

// Refuses bad input. The message names the thing, its value and the fix, and is formatted by option_text().
template <class... Args>
[[noreturn]] void fail(OptionFormat<Args...> format, const Args&... args) {
  throw OptionError(option_text(format, args...));
}

}  // namespace forerun
