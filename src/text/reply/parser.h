#pragma once

#include <memory>
#include <string_view>

#include "text/reply/rules.h"
#include "text/reply/scanning.h"

namespace forerun {

// Takes an answer apart into reasoning, content and tool calls. It works a byte at a time, so the parts join
// to the same whole however the text is cut. What only looked like a call is content.
class ReplyParser {
 public:
  virtual ~ReplyParser() = default;

  void push(std::string_view text, ReplyParts& parts) {
    for (const char byte : text) take(byte, parts);
  }
  // Ends the answer, and gives what was held back.
  virtual void flush(ReplyParts& parts) = 0;

  virtual bool is_thinking() const = 0;
  virtual bool is_in_call() const = 0;
  int whole_calls() const { return whole_calls_; }

 protected:
  virtual void take(char byte, ReplyParts& parts) = 0;

  int whole_calls_ = 0;
};

// The rules must outlive the parser.
std::unique_ptr<ReplyParser> parse_reply(const ReplyRules& rules);

}  // namespace forerun
