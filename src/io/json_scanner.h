#pragma once

namespace forerun {

// Tracks the nesting depth of JSON text, a byte at a time, without validating it.
class JsonScanner {
 public:
  // Returns whether the byte lies outside every string. A string's quotes count as inside.
  bool take(char byte) {
    if (in_string_) {
      in_string_ = is_escaped_ || byte != '"';
      is_escaped_ = !is_escaped_ && byte == '\\';
      return false;
    }
    in_string_ = byte == '"';
    if (byte == '{' || byte == '[') ++depth_;
    if (byte == '}' || byte == ']') --depth_;
    return !in_string_;
  }

  int depth() const { return depth_; }

 private:
  int depth_ = 0;
  bool in_string_ = false;
  bool is_escaped_ = false;
};

}  // namespace forerun
