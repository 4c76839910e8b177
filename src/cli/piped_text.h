#pragma once

#include <string>

#include "base/stopwatch.h"
#include "io/input.h"

namespace forerun::cli {

// After this long without input, Forerun says that it is waiting for standard input.
constexpr int kSilenceMilliseconds = 2000;

// The text that a pipe, a socket or a redirected file brings to standard input, as part of the prompt.
class PipedText {
 public:
  // Reads standard input to its end, except with a PROMPT under mpirun, which gives a rank an open pipe even
  // when nothing is piped. There, the text is used only if it has begun to arrive by the time of join().
  explicit PipedText(bool has_prompt);

  // Returns the piped text, a blank line and `prompt`.
  std::string join(const std::string& prompt);

  // Throws if text has arrived that join() did not wait for.
  void check_none_came_late() const;

 private:
  void read_to_end();

  const Input input_ = Input::standard();
  const Stopwatch since_start_;
  const bool has_prompt_;
  bool is_unread_ = false;
  std::string text_;
};

}  // namespace forerun::cli
