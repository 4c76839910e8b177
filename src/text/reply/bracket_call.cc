#include "text/reply/call_head.h"
#include "text/reply/json_repair.h"

namespace forerun {
namespace {

// Reads a head, and then arguments in brackets: name[ARGS]{"key": 1}, name{key:1} or name(key=1).
class BracketCall final : public CallReader {
 public:
  BracketCall(const ReplyRules& rules, bool has_open_tag)
      : head_(rules, has_open_tag),
        opener_(rules.syntax->calls.style.kind == ArgumentStyle::Kind::kPython ? '(' : '{'),
        arguments_(end_tags_of(rules.syntax->calls), rules.syntax->calls.style) {}

  bool has_name() const override { return has_name_; }
  std::string_view unread() const override { return arguments_.end_tag(); }
  bool complete(bool /*is_tentative*/, ReplyParts& /*parts*/) override { return false; }

  Status take(char byte, ReplyParts& parts) override {
    if (head_.has_ended()) return take_argument(byte, parts);
    const Status status = head_.take(byte);
    if (status != Status::kEnded) return status;
    return head_.unread().empty() ? Status::kIncomplete : take_argument(byte, parts);
  }

  void flush(ReplyParts& parts) override { add_part(parts, ReplyPart::Kind::kArguments, arguments_.flush()); }

 private:
  Status take_argument(char byte, ReplyParts& parts) {
    if (!has_name_) {
      // A word before a remark in parentheses is prose.
      if (byte != opener_) return is_blank(byte) && opener_ == '{' ? Status::kIncomplete : Status::kNoCall;
      has_name_ = true;
      add_part(parts, ReplyPart::Kind::kCall, head_.name());
    }
    std::string json;
    const bool ends = arguments_.take(byte, json);
    add_part(parts, ReplyPart::Kind::kArguments, json);
    return ends ? Status::kEnded : Status::kIncomplete;
  }

  CallHead head_;
  char opener_;
  JsonRepair arguments_;
  bool has_name_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_bracket_call(const ReplyRules& rules, bool has_open_tag) {
  return std::make_unique<BracketCall>(rules, has_open_tag);
}

}  // namespace forerun
