#pragma once

#include <memory>

#include "text/reply/rules.h"
#include "text/reply/scanning.h"

namespace forerun {

// Parses one tool call, a byte at a time. It emits the name as soon as it is sure of a call, and then streams
// the arguments.
class CallReader {
 public:
  enum class Status { kIncomplete, kEnded, kNoCall };  // kNoCall is possible only before the name is emitted

  virtual ~CallReader() = default;
  virtual Status take(char byte, ReplyParts& parts) = 0;
  virtual bool has_name() const = 0;
  // After kEnded: any bytes that were consumed to find the end, but are not part of the call.
  virtual std::string_view unread() const = 0;
  // Call at the model's EOS. Completes the call if it lacks only end tags, and returns whether it did. A
  // tentative call (see CallFinder) is completed only if its last value was closed.
  virtual bool complete(bool is_tentative, ReplyParts& parts) = 0;
  // Emits what is held back of a truncated call whose name was already emitted.
  virtual void flush(ReplyParts& parts) = 0;
};

inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// `rules` must outlive these readers. This one starts at the opening brace.
std::unique_ptr<CallReader> read_json_call(const ReplyRules& rules, bool has_open_tag);
// Starts after "<function=".
std::unique_ptr<CallReader> read_xml_call(const ReplyRules& rules, bool has_open_tag);
// Starts after "call:".
std::unique_ptr<CallReader> read_gemma_call(const ReplyRules& rules, bool has_open_tag);

}  // namespace forerun
