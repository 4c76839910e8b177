#pragma once

#include <string>

#include "text/reply/call_reader.h"

namespace forerun {

// Reads the head of a call that is not one JSON object: its name, and the marks up to its arguments.
class CallHead {
 public:
  // The rules must outlive the head.
  CallHead(const ReplyRules& rules, bool has_open_tag)
      : rules_(rules), form_(rules.syntax->calls.named_form()), has_open_tag_(has_open_tag) {}

  // Returns kEnded once the head is whole and names a tool that may be called.
  CallReader::Status take(char byte);

  bool has_ended() const { return !name_.empty(); }
  const std::string& name() const { return name_; }
  // After kEnded: the bytes that showed where the name ends, and belong to the arguments.
  const std::string& unread() const { return text_; }

 private:
  const ReplyRules& rules_;
  const CallForm& form_;
  bool has_open_tag_;
  std::string text_;
  std::string name_;
};

// Models also write <function="f"> and <parameter="x">.
std::string unquoted(std::string_view name);

}  // namespace forerun
