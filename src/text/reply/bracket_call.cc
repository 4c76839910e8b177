#include <nlohmann/json.hpp>

#include "text/reply/call_head.h"
#include "text/reply/json_repair.h"
#include "text/reply/parameter_types.h"

namespace forerun {
namespace {

// Parses each string among the arguments in `json` that the tool's schema does not allow to be a string.
std::string with_declared_types(const std::string& json, const Tool* tool) {
  const Json arguments = try_parse_json(json);
  if (tool == nullptr || !arguments.is_object()) return json;
  std::string typed;
  for (const auto& [key, value] : arguments.items()) {
    const parameter::Types types = parameter::types_of(*tool->parameters, key, {}).value_or(parameter::kAny);
    const bool is_quoted = value.is_string() && (types & (parameter::kText | parameter::kWord)) == 0;
    typed.append(typed.empty() ? "" : ", ").append(dump_json(key)).append(": ");
    typed += is_quoted ? parameter::to_json(value.get<std::string>(), types) : dump_json(value);
  }
  return "{" + typed + "}";
}

// Reads a head, and then arguments in brackets: name[ARGS]{"key": 1}, name{key:1} or name(key=1).
class BracketCall final : public CallReader {
 public:
  BracketCall(const ReplyRules& rules, bool has_open_tag)
      : rules_(rules),
        head_(rules, has_open_tag),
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

  void flush(ReplyParts& parts) override {
    add_part(parts, ReplyPart::Kind::kArguments, held_ + arguments_.flush());
  }

 private:
  Status take_argument(char byte, ReplyParts& parts) {
    if (!has_name_) {
      // "look (twice)" is prose, so a Python call has no blank before its parenthesis.
      if (byte != opener_) return is_blank(byte) && opener_ == '{' ? Status::kIncomplete : Status::kNoCall;
      has_name_ = true;
      add_part(parts, ReplyPart::Kind::kCall, head_.name());
    }
    const bool ends = arguments_.take(byte, held_);
    if (rules_.syntax->calls.style.quotes_all_values) {
      if (!ends) return Status::kIncomplete;
      held_ = with_declared_types(held_, rules_.find(head_.name()));
    }
    add_part(parts, ReplyPart::Kind::kArguments, std::exchange(held_, {}));
    return ends ? Status::kEnded : Status::kIncomplete;
  }

  const ReplyRules& rules_;
  CallHead head_;
  char opener_;
  JsonRepair arguments_;
  std::string held_;  // the arguments so far, if their types are decided at the end
  bool has_name_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_bracket_call(const ReplyRules& rules, bool has_open_tag) {
  return std::make_unique<BracketCall>(rules, has_open_tag);
}

}  // namespace forerun
