#pragma once

#include <memory>

#include "text/reply/rules.h"
#include "text/reply/scanning.h"

namespace forerun {

// Reads one tool call, a byte at a time. It gives the name as soon as it is sure of a call, and then the
// arguments as they come.
class CallReader {
 public:
  enum class Verdict { kGoesOn, kEnded, kNoCall };  // the last only before the name is given

  virtual ~CallReader() = default;
  virtual Verdict take(char byte, ReplyParts& parts) = 0;
  virtual bool has_name() const = 0;
  // After kEnded: the tag that showed the end, if it is not part of the call.
  virtual std::string_view unread() const = 0;
  // The model has ended its answer here. Completes the call if it lacks only end tags, and returns whether it
  // did. A tentative call may be mere talk, so the end of its last value must have been written.
  virtual bool complete(bool is_tentative, ReplyParts& parts) = 0;
  // Gives what it holds back of a call that has its name and is cut.
  virtual void flush(ReplyParts& parts) = 0;
};

inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// From the opening brace on. The rules must outlive the reader. `has_mark` is as in ReplyRules::may_call().
std::unique_ptr<CallReader> read_json_call(const ReplyRules& rules, bool has_mark);
// From after "<function=".
std::unique_ptr<CallReader> read_xml_call(const ReplyRules& rules, bool has_mark);
// From after "call:".
std::unique_ptr<CallReader> read_gemma_call(const ReplyRules& rules, bool has_mark);

}  // namespace forerun
