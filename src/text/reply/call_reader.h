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
  // Gives what it holds back of a call that has its name and is cut.
  virtual void flush(ReplyParts& /*parts*/) {}
};

inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// Adds to the arguments a piece of a JSON string, which may end inside a character.
void add_escaped(ReplyParts& parts, std::string_view text);

// From the opening brace on. The rules must outlive the reader.
std::unique_ptr<CallReader> read_json_call(const ReplyRules& rules);
// From after "<function=".
std::unique_ptr<CallReader> read_xml_call(const ReplyRules& rules);
// From after "call:".
std::unique_ptr<CallReader> read_gemma_call(const ReplyRules& rules);

}  // namespace forerun
