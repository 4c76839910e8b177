#include "text/reply/json_repair.h"
#include "text/reply/syntax.h"

namespace forerun {
namespace {

// Reads name{key:<|"|>text<|"|>,more:[1,true]}.
class GemmaCall final : public CallReader {
 public:
  GemmaCall(const ReplyRules& rules, bool has_open_tag)
      : rules_(rules),
        has_open_tag_(has_open_tag),
        arguments_({syntax_of(rules.form).call_close, syntax_of(rules.form).call_open},
                   JsonRepair::Dialect::kGemma) {}

  bool has_name() const override { return has_name_; }
  std::string_view unread() const override { return arguments_.end_tag(); }
  bool complete(bool /*is_tentative*/, ReplyParts& /*parts*/) override { return false; }

  Status take(char byte, ReplyParts& parts) override {
    if (!has_name_) {
      if (is_blank(byte) || byte == '<') return Status::kNoCall;
      if (byte != '{') {
        name_ += byte;
        return Status::kIncomplete;
      }
      if (!rules_.may_call(name_, has_open_tag_)) return Status::kNoCall;
      has_name_ = true;
      add_part(parts, ReplyPart::Kind::kCall, name_);
    }
    std::string json;
    const bool ends = arguments_.take(byte, json);
    add_part(parts, ReplyPart::Kind::kArguments, json);
    return ends ? Status::kEnded : Status::kIncomplete;
  }

  void flush(ReplyParts& parts) override { add_part(parts, ReplyPart::Kind::kArguments, arguments_.flush()); }

 private:
  const ReplyRules& rules_;
  bool has_open_tag_;
  JsonRepair arguments_;
  std::string name_;
  bool has_name_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_gemma_call(const ReplyRules& rules, bool has_open_tag) {
  return std::make_unique<GemmaCall>(rules, has_open_tag);
}

}  // namespace forerun
