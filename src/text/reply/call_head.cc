#include "text/reply/call_head.h"

#include <algorithm>

#include "text/reply/mark.h"

namespace forerun {

CallReader::Status CallHead::take(char byte) {
  using Status = CallReader::Status;
  // The lead was matched without the blanks at its end, as in "Action: name".
  if (text_.empty() && is_blank(byte) && !form_.lead.empty() && is_blank(form_.lead.back()))
    return Status::kIncomplete;
  text_ += byte;
  // With no mark before the name, any word could start a call. Stop at once if it is no tool's, so that prose
  // streams.
  const auto may_become = [&](const Tool& tool) {
    return tool.name.starts_with(text_) || text_.starts_with(tool.name);
  };
  if (!has_open_tag_ && form_.lead.empty() && form_.head[0] == kNameField &&
      std::ranges::none_of(rules_.tools, may_become))
    return Status::kNoCall;
  const MarkMatch match = match_mark(trimmed(form_.head), text_);
  if (!match.is_whole()) return match.is_partial() ? Status::kIncomplete : Status::kNoCall;

  const Tool* tool = rules_.find(unquoted(match.name));
  const std::string name = tool != nullptr && !tool->is_strict ? tool->name : std::string(match.name);
  // Without an opening tag, a strict tool's grammar has checked the call only if the form needs none or its
  // lead is a tag.
  const CallForm& own = rules_.syntax->calls;
  if (!rules_.may_call(name, has_open_tag_, own.starts_bare() || own.lead.starts_with('<')))
    return Status::kNoCall;
  name_ = name;
  text_.erase(0, match.size);
  return Status::kEnded;
}

std::string unquoted(std::string_view name) {
  const bool is_quoted = name.size() > 2 && is_among(name[0], "\"'") && name.back() == name[0];
  return std::string(is_quoted ? name.substr(1, name.size() - 2) : name);
}

}  // namespace forerun
