#include <array>
#include <nlohmann/json.hpp>

#include "text/reply/call_head.h"
#include "text/reply/mark.h"
#include "text/reply/parameter_types.h"

namespace forerun {
namespace {

// In Qwen's XML, these are </parameter>, </function>, </tool_call>, <tool_call>, <function=f> and
// <parameter=x>. The three end tags are in the order in which a call has them.
enum class CallTag { kNone, kPartial, kValueEnd, kFunctionEnd, kCallEnd, kCall, kFunction, kKey };

bool is_end_tag(CallTag tag) { return tag >= CallTag::kValueEnd && tag <= CallTag::kCallEnd; }

// Parses a call with tagged arguments, such as Qwen's XML. Nothing is escaped and models drop end tags, so a
// run of tags is held back until it is clearly markup and not part of the value.
class TaggedCall final : public CallReader {
 public:
  TaggedCall(const ReplyRules& rules, bool has_open_tag)
      : rules_(rules),
        form_(rules.syntax->calls.named_form()),
        style_(form_.style),
        head_(rules, has_open_tag),
        function_tag_(form_.lead.empty() ? "" : form_.lead + std::string(trimmed(form_.head))),
        marks_{
            {{style_.value_end, CallTag::kValueEnd},
             {trimmed(form_.foot), CallTag::kFunctionEnd},
             {trimmed(trimmed(form_.call_close).empty() ? form_.close : form_.call_close), CallTag::kCallEnd},
             {style_.key_tag, CallTag::kKey},
             {function_tag_, CallTag::kFunction},
             {trimmed(form_.call_open), CallTag::kCall}}} {}

  bool has_name() const override { return state_ == State::kValue || state_ == State::kEnded; }
  std::string_view unread() const override { return tag_; }

  Status take(char byte, ReplyParts& parts) override {
    if (state_ == State::kName) return take_name(byte, parts);
    if (state_ == State::kAfterName) return take_after_name(byte, parts);
    take_value(byte, parts);
    return state_ == State::kEnded ? Status::kEnded : Status::kIncomplete;
  }

  bool complete(bool is_tentative, ReplyParts& parts) override {
    if (state_ == State::kAfterName && !is_tentative && tag_.empty()) {
      emit_name(parts);
    } else if (!value_.stray.empty()) {
      tag_ = value_.stray;
      end_value(parts);
    } else if (state_ == State::kValue && (!is_tentative || is_end_tag(value_.last_tag))) {
      end_last_value(parts);
    } else {
      return false;
    }
    end_call(parts);
    return true;
  }

  // Stray text is dropped, because an unfinished call must be the answer's last part.
  void flush(ReplyParts& parts) override {
    if (is_end_tag(value_.last_tag)) return end_value(parts);
    release(parts);
    if (!value_.streams) write_escaped(value_.text, parts);
  }

 private:
  enum class State { kName, kAfterName, kValue, kEnded };

  struct Value {
    std::string key;
    std::optional<parameter::Types> types;
    std::string text;    // the value so far
    std::string blanks;  // white space before `run`, held back
    std::string run;     // consecutive tags and white space, held back
    std::string stray;   // text after the end tag of a number, boolean or null, held back
    CallTag first_tag = CallTag::kNone;
    CallTag last_tag = CallTag::kNone;
    bool has_begun = false;
    bool is_inline = true;  // no newline follows its key
    bool has_crlf = false;
    bool streams = false;
    bool has_example = false;  // the value quotes another call
    bool is_in_example = false;
  };

  static void write(std::string_view json, ReplyParts& parts) {
    add_part(parts, ReplyPart::Kind::kArguments, json);
  }

  static void write_escaped(std::string_view text, ReplyParts& parts) {
    std::string json;
    append_escaped(json, text);
    write(json, parts);
  }

  CallTag tag_of(std::string_view text) const {
    for (const auto& [mark, tag] : marks_) {
      const MarkMatch match = match_mark(mark, text);
      if (!match.is_none()) return match.is_whole() ? tag : CallTag::kPartial;
    }
    return CallTag::kNone;
  }

  Status take_name(char byte, ReplyParts& parts) {
    const Status status = head_.take(byte);
    if (status != Status::kEnded) return status;
    state_ = State::kAfterName;
    return head_.unread().empty() ? Status::kIncomplete : take_after_name(byte, parts);
  }

  // If prose follows <function=name>, the model was only mentioning it.
  Status take_after_name(char byte, ReplyParts& parts) {
    if (tag_.empty() && is_blank(byte)) return Status::kIncomplete;
    const CallTag tag = tag_of(tag_ += byte);
    if (tag == CallTag::kValueEnd) tag_.clear();  // ignore a stray </parameter>
    if (tag == CallTag::kPartial || tag == CallTag::kValueEnd) return Status::kIncomplete;
    if (tag != CallTag::kKey && !is_end_tag(tag)) return Status::kNoCall;
    emit_name(parts);
    if (tag == CallTag::kKey) {
      begin_value(parts);
      return Status::kIncomplete;
    }
    if (tag == CallTag::kFunctionEnd) tag_.clear();
    end_call(parts);
    return Status::kEnded;
  }

  void take_value(char byte, ReplyParts& parts) {
    if (!value_.stray.empty()) return take_stray(byte, parts);
    const bool starts_crlf = value_.is_inline && value_.text.empty() && value_.run.empty() && tag_.empty() &&
                             value_.blanks == "\r";
    if ((!std::exchange(value_.has_begun, true) || starts_crlf) && byte == '\n' && style_.pads_values) {
      value_.is_inline = false;
      value_.has_crlf = !std::exchange(value_.blanks, {}).empty();
      return;
    }
    if (!tag_.empty() && tag_of(tag_ + byte) == CallTag::kNone) return retake(byte, parts);
    if (tag_.empty() && is_blank(byte))
      return (value_.run.empty() ? value_.blanks : value_.run).push_back(byte);
    const CallTag tag = tag_of(tag_ += byte);
    const bool is_scalar =
        (value_types() & (parameter::kText | parameter::kWord | parameter::kArray | parameter::kObject)) == 0;
    if (tag == CallTag::kNone && is_scalar && is_end_tag(value_.first_tag)) {
      value_.stray = std::exchange(tag_, {});  // no number or constant holds a tag, so the value has ended
    } else if (tag == CallTag::kNone) {
      release(parts);
    } else if (tag != CallTag::kPartial) {
      take_tag(tag, parts);
    }
  }

  // The held-back bytes are no tag, but one may start after the first of them.
  void retake(char byte, ReplyParts& parts) {
    const std::string rest = tag_.substr(1) + byte;
    tag_.resize(1);
    release(parts);
    for (const char each : rest) {
      if (state_ == State::kEnded) {
        tag_ += each;
      } else {
        take_value(each, parts);
      }
    }
  }

  // Stray text is dropped if more of the call follows it soon. Otherwise it is content after the call.
  void take_stray(char byte, ReplyParts& parts) {
    constexpr std::size_t kMaxStrayBytes = 32;
    std::string& stray = value_.stray += byte;
    std::size_t start = 0;
    const auto is_text = [](CallTag tag) { return tag == CallTag::kNone || tag == CallTag::kValueEnd; };
    while (start < stray.size() && is_text(tag_of(stray.substr(start)))) ++start;
    const CallTag tag = start < stray.size() ? tag_of(stray.substr(start)) : CallTag::kNone;
    if (tag == CallTag::kKey || tag == CallTag::kFunctionEnd || tag == CallTag::kCallEnd) {
      tag_ = std::exchange(stray, {}).substr(start);
      take_tag(tag, parts);
    } else if (tag == CallTag::kCall || tag == CallTag::kFunction ||
               (tag == CallTag::kPartial ? start : stray.size()) > kMaxStrayBytes) {
      tag_ = stray;
      end_value(parts);
      end_call(parts);
    }
  }

  void take_tag(CallTag tag, ReplyParts& parts) {
    if (value_.is_in_example || (value_.last_tag == CallTag::kFunction && tag == CallTag::kKey)) {
      value_.has_example = true;
      value_.is_in_example = tag != CallTag::kFunctionEnd;
      return release(parts);
    }
    // A repeated </parameter> may belong to a string value. After any other type it is dropped.
    if (tag == CallTag::kValueEnd && tag == value_.last_tag && (value_types() & parameter::kText) == 0)
      return tag_.clear();
    const bool continues_run = tag == CallTag::kKey ? value_.last_tag == CallTag::kValueEnd
                                                    : is_end_tag(value_.last_tag) && tag > value_.last_tag;
    if (!continues_run && !value_.run.empty()) {
      std::string blanks = split_off_blanks(value_.run);
      std::string own = std::exchange(tag_, {});
      release(parts);
      value_.blanks = std::move(blanks);
      tag_ = std::move(own);
    }
    if (tag == CallTag::kKey ? opens_next_value() : continues_run && run_is_markup()) {
      end_value(parts);
      if (tag == CallTag::kFunctionEnd) tag_.clear();
      return tag == CallTag::kKey ? begin_value(parts) : end_call(parts);
    }
    if (!is_end_tag(tag) && tag != CallTag::kFunction) return release(parts);
    if (value_.run.empty()) value_.first_tag = tag;
    value_.last_tag = tag;
    value_.run += std::exchange(tag_, {});
  }

  // The call's own tags start a line, unless the call is written without newlines.
  bool run_starts_line() const {
    return value_.is_inline || value_.text.empty() || is_among('\n', value_.blanks);
  }

  // Whether the held-back tags are the call's markup, and not text in the value.
  bool run_is_markup() const {
    if (value_.first_tag == CallTag::kValueEnd) return run_starts_line() || is_among('\n', value_.run);
    return run_starts_line() && !value_.has_example;
  }

  // Whether <parameter=key> starts the next value. Without a clear </parameter> first, that takes a form with
  // padded values and a new key, which must be declared if the current one is.
  bool opens_next_value() const {
    if (!value_.run.empty() && run_is_markup()) return true;
    if (!style_.pads_values || (value_.run.empty() && !run_starts_line())) return false;
    const std::string key = key_in_tag();
    return key != value_.key && !earlier_.contains(key) && (!value_.types || types_of(key));
  }

  parameter::Types value_types() const { return value_.types.value_or(parameter::kAny); }

  std::string key_in_tag() const {
    const std::string_view key = match_mark(style_.key_tag, tag_).name;
    return tool_ != nullptr && tool_->is_strict ? std::string(key) : unquoted(key);
  }

  // The key's tag may say whether the value is a string. Otherwise only the schema does.
  std::optional<parameter::Types> types_in_tag() const {
    constexpr parameter::Types kJson = parameter::kAny & ~(parameter::kText | parameter::kWord);
    const std::string_view type = match_mark(style_.key_tag, tag_).word;
    if (style_.quotes_strings) return kJson;
    if (style_.text_type.empty()) return types_of(key_in_tag());
    return type == style_.text_type ? parameter::kText : kJson;
  }

  std::optional<parameter::Types> types_of(const std::string& key) const {
    return tool_ == nullptr ? std::nullopt : parameter::types_of(*tool_->parameters, key, earlier_);
  }

  void emit_name(ReplyParts& parts) {
    tool_ = rules_.find(head_.name());
    add_part(parts, ReplyPart::Kind::kCall, head_.name());
    write("{", parts);
  }

  void begin_value(ReplyParts& parts) {
    value_ = {.key = key_in_tag(), .types = types_in_tag()};
    tag_.clear();
    state_ = State::kValue;
    write((earlier_.empty() ? "" : ", ") + dump_json(value_.key) + ": ", parts);
    add_to_value("", parts);
  }

  void add_to_value(std::string_view text, ReplyParts& parts) {
    constexpr std::size_t kMaxUntypedBytes = 64;  // if the type is still unclear here, the value is buffered
    const bool may_decide = !value_.streams && value_.text.size() < kMaxUntypedBytes;
    value_.text += text;
    if (value_.streams) return write_escaped(text, parts);
    if (!may_decide || !parameter::is_surely_text(value_.text, value_types())) return;
    value_.streams = true;
    write("\"", parts);
    write_escaped(value_.text, parts);
  }

  // Appends the held-back bytes to the value, once they have turned out not to be markup.
  void release(ReplyParts& parts) {
    add_to_value(value_.blanks + value_.run + tag_, parts);
    value_.blanks = value_.run = tag_ = "";
    value_.first_tag = value_.last_tag = CallTag::kNone;
  }

  void end_value(ReplyParts& parts) {
    if (style_.pads_values && value_.blanks.ends_with('\n')) value_.blanks.pop_back();
    if (value_.has_crlf && value_.blanks.ends_with('\r')) value_.blanks.pop_back();
    add_to_value(value_.blanks, parts);
    write(value_.streams ? "\"" : parameter::to_json(value_.text, value_types()), parts);
    constexpr std::size_t kLongestOption = 256;  // of a tagged union
    earlier_[value_.key] = value_.text.substr(0, kLongestOption);
  }

  void end_last_value(ReplyParts& parts) {
    const bool holds_text = !is_end_tag(value_.last_tag) && !(value_.run.empty() && tag_.empty());
    if (holds_text) release(parts);
    tag_.clear();
    end_value(parts);
  }

  void end_call(ReplyParts& parts) {
    write("}", parts);
    state_ = State::kEnded;
  }

  const ReplyRules& rules_;
  const CallForm& form_;
  const ArgumentStyle& style_;
  CallHead head_;
  std::string function_tag_;                                   // the lead and the head
  std::array<std::pair<std::string_view, CallTag>, 6> marks_;  // where two could match, the first counts
  State state_ = State::kName;
  const Tool* tool_ = nullptr;
  std::string tag_;  // the bytes that may become a tag
  Value value_;
  parameter::EarlierValues earlier_;
};

}  // namespace

std::unique_ptr<CallReader> read_tagged_call(const ReplyRules& rules, bool has_open_tag) {
  return std::make_unique<TaggedCall>(rules, has_open_tag);
}

}  // namespace forerun
