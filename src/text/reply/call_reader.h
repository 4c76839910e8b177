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
};

// From the opening brace on. The rules must outlive the reader.
std::unique_ptr<CallReader> read_json_call(const ReplyRules& rules);
// From after "<function=".
std::unique_ptr<CallReader> read_xml_call(const ReplyRules& rules);

}  // namespace forerun
