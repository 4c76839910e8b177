#include "io/json_lines.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "io/blanks.h"
#include "io/request_json.h"

namespace forerun {
namespace {

// Whether an unindented '{' is the record's next list item: json.dumps(indent=0) indents no line.
bool awaits_unindented_item(std::string_view record) {
  return (record.starts_with("{\n\"") || record.starts_with("{\r\n\"")) &&
         is_among(record[record.find_last_not_of(kBlanks)], "[,");
}

}  // namespace

Json JsonLines::Record::parse(std::string_view source) const {
  try {
    return parse_request(box_non_finite(text), source);
  } catch (const Error& error) {
    fail("{}; the file must have one JSON object on each line, or be an array of them", error.what());
  }
}

JsonLines::JsonLines(const std::string& path) : input_(path == "-" ? Input::standard() : Input(path)) {
  if (input_.ready()) refill();  // so that a file in another encoding is refused before a model loads
}

std::optional<JsonLines::Record> JsonLines::take(bool wait) {
  for (;;) {
    while (fed_ < buffer_.size()) {
      if (std::optional<Record> record = feed(buffer_[fed_++])) return record;
    }
    if (has_ended_) return finish_input();
    if (!wait && !input_.ready()) return std::nullopt;
    refill();
  }
}

void JsonLines::refill() {
  buffer_.clear();
  fed_ = 0;
  has_ended_ = !input_.read_some(buffer_);
  if (!std::exchange(has_begun_, true)) check_is_text(buffer_, input_.name());
}

std::optional<JsonLines::Record> JsonLines::feed(char byte) {
  std::string& text = record_.text;
  const bool starts_line = std::exchange(is_at_line_start_, byte == '\n');
  if (byte == '\n') ++line_;
  std::optional<Record> ended;
  if (byte == '{' && form_ != Form::kArray) {
    const bool follows_bracket = text.starts_with('[') && text.find_last_not_of(kBlanks) == 0;
    if (follows_bracket && form_ != Form::kLines) {
      form_ = Form::kArray;
      finish_record();
    } else if (starts_line && !awaits_unindented_item(text)) {
      ended = finish_record();
    }
  }
  if (ends_record(byte)) return finish_record();
  if (text.empty() && is_blank(byte)) return std::nullopt;
  if (text.empty()) record_.line = line_;
  text += byte;
  if (text == kByteOrderMark) text.clear();  // concatenated files may each have one
  return ended;
}

bool JsonLines::ends_record(char byte) {
  const bool is_syntax = scanner_.take(byte);
  if (form_ == Form::kArray) {
    if (scanner_.depth() >= 0) return is_syntax && byte == ',' && scanner_.depth() == 0;
    form_ = Form::kUnknown;
    return true;
  }
  const std::string& text = record_.text;
  const bool is_closed = is_syntax && scanner_.depth() == 0;
  if (text.empty() || !(byte == '\n' || (byte == '\r' && is_closed))) return false;
  const bool is_open = is_syntax && scanner_.depth() > 0;
  if (form_ == Form::kUnknown) {
    const bool goes_on = is_open && is_among(text[text.find_last_not_of(kBlanks)], "{[,:");
    form_ = goes_on ? Form::kIndented : Form::kLines;
  }
  return form_ == Form::kLines || !is_open;
}

std::optional<JsonLines::Record> JsonLines::finish_record() {
  scanner_ = {};
  if (record_.text.empty()) return std::nullopt;
  return std::exchange(record_, {});
}

std::optional<JsonLines::Record> JsonLines::finish_input() {
  if (std::optional<Record> last = finish_record()) return last;
  // An unclosed array may be truncated. Report that with a last record, "[", which fails to parse.
  if (std::exchange(form_, Form::kUnknown) == Form::kArray) return Record{line_, "["};
  return std::nullopt;
}

bool is_batch_line(const Json& line) {
  return (line.contains("url") || line.contains("body")) && !line.contains("messages") &&
         !line.contains("prompt");
}

}  // namespace forerun
