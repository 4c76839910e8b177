#pragma once

#include <memory>
#include <string_view>

#include "text/reply/rules.h"
#include "text/reply/scanning.h"

namespace forerun {

// Splits an answer into reasoning, content and tool calls. It works a byte at a time, so the result does not
// depend on how the text is chunked. Text that only looked like a call is content.
class ReplyParser {
 public:
  // kAside is reasoning, and the tags and headers around it. kAnswer is content and tool calls.
  enum class Region { kAnswer, kAside, kUndecided };

  virtual ~ReplyParser() = default;

  void push(std::string_view text, ReplyParts& parts) {
    for (const char byte : text) take(byte, parts);
  }
  // Ends the answer, and emits what was held back.
  virtual void flush(Ending ending, ReplyParts& parts) = 0;

  virtual bool is_thinking() const = 0;
  // After flush(), whether the last call is unfinished. The arguments of all other calls are valid JSON.
  virtual bool is_in_call() const = 0;
  virtual int whole_calls() const = 0;
  // The region of the last byte, which also applies to the kUndecided bytes right before it.
  virtual Region region() const = 0;
  // If the last byte emitted content: how many bytes before the end of the input that content ends.
  virtual std::size_t held_bytes() const = 0;

 protected:
  virtual void take(char byte, ReplyParts& parts) = 0;
};

// The rules must outlive the parser.
std::unique_ptr<ReplyParser> parse_reply(const ReplyRules& rules);

}  // namespace forerun
