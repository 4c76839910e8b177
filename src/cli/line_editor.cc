#include "cli/line_editor.h"

#include <poll.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>

namespace forerun::cli {
namespace {

constexpr int kHistorySize = 1000;
// Longer than the gaps within a paste, and shorter than those between keys.
constexpr int kPasteMilliseconds = 15;

const char* prompt(EditLine* /*editor*/) { return "> "; }

unsigned char on_enter(EditLine* editor, wint_t /*key*/) {
  pollfd keyboard{.fd = STDIN_FILENO, .events = POLLIN};
  if (::poll(&keyboard, 1, kPasteMilliseconds) > 0) {
    el_winsertstr(editor, L"\n");
    return CC_REFRESH;
  }
  el_wpush(editor, L"\x18\r");  // ^X^M: libedit's own commands are reached only through keys
  return CC_NORM;
}

}  // namespace

LineEditor::LineEditor() {
  std::setlocale(LC_CTYPE, "C.UTF-8");  // prompts are UTF-8, and libedit drops what the locale cannot decode
  editor_.reset(el_init("forerun", stdin, stderr, stderr));
  EditLine* editor = editor_.get();
  HistEvent event;
  history(history_.get(), &event, H_SETSIZE, kHistorySize);
  el_set(editor, EL_HIST, history, history_.get());
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_PROMPT, prompt);
  el_wset(editor, EL_ADDFN, L"enter", L"Send the message, unless more of it follows", on_enter);
  el_set(editor, EL_BIND, "^M", "enter", nullptr);
  el_set(editor, EL_BIND, "^J", "enter", nullptr);
  el_set(editor, EL_BIND, "^X^M", "ed-newline", nullptr);
  el_set(editor, EL_BIND, "^I", "ed-insert", nullptr);
}

std::optional<std::string> LineEditor::read() {
  // Switch the terminal to raw mode before libedit shows the prompt, or a pasted line is cut at 4,095 bytes.
  // If standard error is no terminal, libedit leaves the editing to the terminal driver.
  if (isatty(STDERR_FILENO) != 0) el_set(editor_.get(), EL_PREP_TERM, 1);
  int count = 0;
  const char* line = el_gets(editor_.get(), &count);
  if (line == nullptr || count <= 0) return std::nullopt;
  std::string message = line;
  if (message.ends_with('\n')) message.pop_back();
  HistEvent event;
  if (!message.empty()) history(history_.get(), &event, H_ENTER, message.c_str());
  return message;
}

}  // namespace forerun::cli
