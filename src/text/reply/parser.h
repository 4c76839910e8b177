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
  // kAside is reasoning, and the marks and headers around it. kAnswer is content and calls.
  enum class Region { kAnswer, kAside, kUndecided };

  virtual ~ReplyParser() = default;

  void push(std::string_view text, ReplyParts& parts) {
    for (const char byte : text) take(byte, parts);
  }
  // Ends the answer, and gives what was held back.
  virtual void flush(Ending ending, ReplyParts& parts) = 0;

  virtual bool is_thinking() const = 0;
  // After flush(), whether the last call is unfinished. The arguments of all other calls are valid JSON.
  virtual bool is_in_call() const = 0;
  virtual int whole_calls() const = 0;
  // Of the last byte, and of the undecided bytes right before it.
  virtual Region region() const = 0;
  // If the last byte gave content, that content ends so many bytes before the end of the text.
  virtual std::size_t held_bytes() const = 0;

 protected:
  virtual void take(char byte, ReplyParts& parts) = 0;
};

// The rules must outlive the parser.
std::unique_ptr<ReplyParser> parse_reply(const ReplyRules& rules);

}  // namespace forerun
