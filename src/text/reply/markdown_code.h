#pragma once

namespace forerun {

// Tracks whether text is inside a Markdown code span or fence, a byte at a time. A span also ends with its
// line, so that a stray backtick does no harm.
class MarkdownCode {
 public:
  // Returns whether the backticks or tildes right before this byte closed the code.
  bool take(char byte) {
    const bool closes = run_.size > 0 && byte != run_.byte && end_run();
    if (byte == '`' || byte == '~') {
      if (run_.size == 0) run_ = {byte, 0, is_line_start_};
      ++run_.size;
    }
    if (byte == '\n') {
      is_first_line_ = false;
      if (opener_.size < kFence) opener_ = {};
    }
    is_line_start_ = byte == '\n' || (is_line_start_ && (byte == ' ' || byte == '\t'));
    return closes;
  }

  bool is_open() const { return opener_.size > 0; }

 private:
  static constexpr int kFence = 3;

  struct Run {
    char byte = 0;
    int size = 0;
    bool starts_line = false;
  };

  bool end_run() {
    const Run run = run_;
    run_ = {};
    if (!is_open()) {
      if (run.byte == '`' || (run.size >= kFence && run.starts_line)) opener_ = run;
      is_first_line_ = true;
      return false;
    }
    const bool fits = is_first_line_ ? run.size == opener_.size : run.starts_line && run.size >= opener_.size;
    if (run.byte != opener_.byte || !fits) return false;
    opener_ = {};
    return true;
  }

  Run run_;
  Run opener_;
  bool is_line_start_ = true;
  bool is_first_line_ = false;  // still on the line where the code opened
};

}  // namespace forerun
