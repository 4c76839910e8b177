#pragma once

#include <stdexcept>

namespace forerun {

// Bad input, or a machine that cannot do what was asked. The message names the cause and the fix.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A prompt leaves no room in the context for an answer.
class PromptTooLong : public Error {
 public:
  using Error::Error;
};

}  // namespace forerun
