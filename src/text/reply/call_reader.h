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

// `rules` must outlive these readers. This one starts at the opening brace of a JSON call.
std::unique_ptr<CallReader> read_json_call(const ReplyRules& rules, bool has_open_tag);
// These start at a call's head. The first reads tagged arguments, and the second those of any other style.
std::unique_ptr<CallReader> read_tagged_call(const ReplyRules& rules, bool has_open_tag);
std::unique_ptr<CallReader> read_bracket_call(const ReplyRules& rules, bool has_open_tag);

// The marks that end a call whose brackets are still open.
inline std::vector<std::string_view> end_tags_of(const CallForm& form) {
  std::vector<std::string_view> tags = form.closers();
  for (const std::string_view opener : form.openers()) tags.push_back(opener);
  return tags;
}

}  // namespace forerun
