#include "cli/piped_text.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/fail.h"
#include "cli/log.h"
#include "comm/peers.h"
#include "io/files.h"

namespace forerun::cli {
namespace {

// mpirun forwards text that is already there within a few milliseconds of a rank's start.
constexpr double kForwardingSeconds = 0.25;

constexpr const char* kUnderMpirun = "to wait for it, leave PROMPT out and pipe the whole prompt";

// False for a terminal and for /dev/null, which nohup opens for writing only.
bool standard_input_has_text() {
  struct stat status{};
  return ::fstat(STDIN_FILENO, &status) == 0 && !S_ISCHR(status.st_mode);
}

}  // namespace

PipedText::PipedText(bool has_prompt) : has_prompt_(has_prompt), is_unread_(standard_input_has_text()) {
  if (is_unread_ && !(has_prompt && launched().size > 0)) read_to_end();
}

void PipedText::read_to_end() {
  is_unread_ = false;
  bool has_told = false;
  do {
    if (has_told || input_.wait(kSilenceMilliseconds)) continue;
    has_told = true;
    print_notice(has_prompt_
                     ? "waiting for the end of standard input, whose text joins the prompt; if there is "
                       "none to come, add < /dev/null to the command"
                     : "waiting for the end of standard input, which is the prompt; close it, or give a "
                       "PROMPT and add < /dev/null to the command");
  } while (input_.read_some(text_));
  check_is_text(text_, input_.name());
  if (text_.starts_with(kByteOrderMark)) text_.erase(0, kByteOrderMark.size());
}

std::string PipedText::join(const std::string& prompt) {
  const double grace = std::max(kForwardingSeconds - since_start_.seconds(), 0.0);
  if (is_unread_ && input_.wait(static_cast<int>(grace * 1000))) read_to_end();
  if (is_unread_) {
    print_notice(
        fmt::format("under mpirun, PROMPT runs at once, and standard input has brought no text so far; {}",
                    kUnderMpirun));
  }
  if (text_.empty() || prompt.empty()) return text_ + prompt;
  return text_ + (text_.ends_with('\n') ? "\n" : "\n\n") + prompt;
}

void PipedText::check_none_came_late() const {
  std::string late;
  if (is_unread_ && input_.ready()) input_.read_some(late);
  if (late.find_first_not_of(" \t\r\n") != std::string::npos)
    fail("text came on standard input too late to join the prompt; {}", kUnderMpirun);
}

}  // namespace forerun::cli
