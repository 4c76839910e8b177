#pragma once

#include <optional>
#include <string>

#include "io/files.h"
#include "io/input.h"
#include "io/json_scanner.h"

namespace forerun {

// Splits a file of JSON objects into records as it reads. The first record decides the form: JSON Lines,
// objects that are indented over several lines, or an array of objects. Outside an array, a damaged record
// ends before the next line that starts with a brace. A brace that continues an open list starts no record,
// since json.dump(indent=0) writes such lines.
class JsonLines {
 public:
  struct Record {
    int line = 0;  // where it starts; from 1, blank lines included
    std::string text;

    // `source` names it in errors.
    Json parse(std::string_view source) const;
  };

  // "-" is standard input.
  explicit JsonLines(const std::string& path);

  // Whether nothing at all has arrived within this time, not even the end.
  bool stays_silent(int milliseconds) const { return !has_begun_ && !input_.wait(milliseconds); }
  // Waits for a record. Nothing at the end.
  std::optional<Record> next() { return take(true); }
  // Nothing unless a whole record has arrived.
  std::optional<Record> next_if_ready() { return take(false); }

 private:
  enum class Form { kUnknown, kLines, kIndented, kArray };

  std::optional<Record> take(bool wait);
  void refill();
  std::optional<Record> feed(char byte);  // returns the record that the byte ends
  bool ends_record(char byte);
  std::optional<Record> finish_record();
  std::optional<Record> finish_input();

  Input input_;
  std::string buffer_;
  std::size_t fed_ = 0;  // bytes of the buffer
  bool has_begun_ = false;
  bool has_ended_ = false;
  int line_ = 1;
  bool is_at_line_start_ = true;
  Form form_ = Form::kUnknown;
  Record record_;        // so far
  JsonScanner scanner_;  // of the record
};

}  // namespace forerun
