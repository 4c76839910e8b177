#pragma once

#include <exception>
#include <string>
#include <string_view>
#include <utility>

#include "forerun/error.h"

namespace forerun {

// Text that may name engine options, spelled once for each front end.
struct OptionText {
  // Recognizes the options in `text` by their flags, so `text` must not contain the user's input.
  explicit OptionText(std::string_view text);
  OptionText(std::string flags, std::string arguments)
      : with_flags(std::move(flags)), with_arguments(std::move(arguments)) {}
  // The message of any exception. Only an OptionError's has two spellings.
  static OptionText of(const std::exception& error);

  std::string with_flags;      // for the command and the C++ library: "--max-batch is 0"
  std::string with_arguments;  // for Python: "max_num_seqs is 0"
};

// An error whose message names options. what() spells them as flags.
template <class Base = Error>
struct OptionError : Base, OptionText {
  explicit OptionError(OptionText text) : Base(text.with_flags), OptionText(std::move(text)) {}
  explicit OptionError(std::string_view text) : OptionError(OptionText(text)) {}
};

}  // namespace forerun
