#pragma once

#include <optional>
#include <string>

#include "io/files.h"
#include "io/input.h"
#include "io/json_scanner.h"

namespace forerun {

// Splits a file of JSON objects into records as it reads. The first record decides the form: JSON Lines,
// objects that are indented over several lines, or an array of objects. Outside an array, a damaged record
// ends before the next line that starts with a brace, unless that brace continues an open list, as in the
// output of json.dump(indent=0).
class JsonLines {
 public:
  struct Record {
    int line = 0;  // its first line, counted from 1 with blank lines included
    std::string text;

    // `source` names the record in errors.
    Json parse(std::string_view source) const;
  };

  // "-" is standard input.
  explicit JsonLines(const std::string& path);

  // True if nothing, not even the end of the input, has arrived after waiting this long.
  bool stays_silent(int milliseconds) const { return !has_begun_ && !input_.wait(milliseconds); }
  // Waits for the next record. Nullopt at the end of the input.
  std::optional<Record> next() { return take(true); }
  // Does not wait: nullopt unless a whole record has arrived.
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
  std::size_t fed_ = 0;  // bytes of buffer_ already passed to feed()
  bool has_begun_ = false;
  bool has_ended_ = false;
  int line_ = 1;
  bool is_at_line_start_ = true;
  Form form_ = Form::kUnknown;
  Record record_;        // the record being read
  JsonScanner scanner_;  // tracks its nesting
};

// Whether `line` wraps its request as in an OpenAI Batch file: {"custom_id": ..., "url": ..., "body": ...}.
bool is_batch_line(const Json& line);

}  // namespace forerun
