#pragma once

#include <histedit.h>

#include <memory>
#include <optional>
#include <string>

namespace forerun::cli {

// Reads messages from the terminal, with editing and history. It draws on standard error.
class LineEditor {
 public:
  LineEditor();

  // Lines that arrive together, as in a paste, are one message. Returns nothing at the end of the input.
  std::optional<std::string> read();

 private:
  std::unique_ptr<History, decltype(&history_end)> history_{history_init(), history_end};
  std::unique_ptr<EditLine, decltype(&el_end)> editor_{nullptr, el_end};
};

}  // namespace forerun::cli
