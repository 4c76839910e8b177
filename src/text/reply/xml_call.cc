#include <nlohmann/json.hpp>

#include "text/reply/parameter_types.h"
#include "text/reply/syntax.h"

namespace forerun {
namespace {

// The three end tags are in the order in which a call has them.
enum class XmlTag { kNone, kPartial, kValueEnd, kFunctionEnd, kCallEnd, kCall, kFunction, kKey };

constexpr std::size_t kLongestXmlTag = 256;

XmlTag xml_tag_of(std::string_view text) {
  constexpr std::pair<std::string_view, XmlTag> kTags[] = {
      {"</parameter>", XmlTag::kValueEnd}, {"</function>", XmlTag::kFunctionEnd},
      {"</tool_call>", XmlTag::kCallEnd},  {kCallOpen, XmlTag::kCall},
      {"<function=", XmlTag::kFunction},   {"<parameter=", XmlTag::kKey}};
  for (const auto& [start, tag] : kTags) {
    if (!start.starts_with(text) && !text.starts_with(start)) continue;
    if (text.size() > kLongestXmlTag || (text.size() > 1 && is_among(text.back(), "\n<"))) break;
    return text.ends_with('>') ? tag : XmlTag::kPartial;
  }
  return XmlTag::kNone;
}

// Models also write <function="f"> and <parameter="x">.
std::string unquoted(const std::string& name) {
  const bool is_quoted = name.size() > 2 && is_among(name[0], "\"'") && name.back() == name[0];
  return is_quoted ? name.substr(1, name.size() - 2) : name;
}

bool is_end_tag(XmlTag tag) { return tag >= XmlTag::kValueEnd && tag <= XmlTag::kCallEnd; }

// Parses Qwen's XML call. A value lies between two newlines, which are not part of it. Nothing is escaped and
// models drop end tags, so a run of tags is held back until it is clearly markup and not part of the value.
class XmlCall final : public CallReader {
 public:
  XmlCall(const ReplyRules& rules, bool has_open_tag) : rules_(rules), has_open_tag_(has_open_tag) {}

  bool has_name() const override { return state_ == State::kValue || state_ == State::kEnded; }
  std::string_view unread() const override { return tag_; }

  Status take(char byte, ReplyParts& parts) override {
    if (state_ == State::kName) return take_name(byte);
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

  void flush(ReplyParts& parts) override {
    if (is_end_tag(value_.last_tag)) {
      end_value(parts);
      return add_part(parts, ReplyPart::Kind::kContent, value_.stray);
    }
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
    XmlTag first_tag = XmlTag::kNone;
    XmlTag last_tag = XmlTag::kNone;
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

  Status take_name(char byte) {
    if (byte == '\n' || byte == '<') return Status::kNoCall;
    if (byte == '>') {
      const std::string bare = unquoted(name_);
      if (const Tool* tool = rules_.find(bare); tool != nullptr && !tool->is_strict) name_ = bare;
      // In Qwen's XML form, a strict tool's grammar also covers a call without the opening tag.
      const bool is_checked = rules_.form == ToolForm::kQwenXml && rules_.find(name_) != nullptr;
      if (!is_checked && !rules_.may_call(name_, has_open_tag_)) return Status::kNoCall;
      state_ = State::kAfterName;
    } else {
      name_ += byte;
    }
    return Status::kIncomplete;
  }

  // If prose follows <function=name>, the model was only mentioning it.
  Status take_after_name(char byte, ReplyParts& parts) {
    if (tag_.empty() && is_blank(byte)) return Status::kIncomplete;
    const XmlTag tag = xml_tag_of(tag_ += byte);
    if (tag == XmlTag::kValueEnd) tag_.clear();  // ignore a stray </parameter>
    if (tag == XmlTag::kPartial || tag == XmlTag::kValueEnd) return Status::kIncomplete;
    if (tag != XmlTag::kKey && !is_end_tag(tag)) return Status::kNoCall;
    emit_name(parts);
    if (tag == XmlTag::kKey) {
      begin_value(parts);
      return Status::kIncomplete;
    }
    if (tag == XmlTag::kFunctionEnd) tag_.clear();
    end_call(parts);
    return Status::kEnded;
  }

  void take_value(char byte, ReplyParts& parts) {
    if (!value_.stray.empty()) return take_stray(byte, parts);
    const bool starts_crlf = value_.is_inline && value_.text.empty() && value_.run.empty() && tag_.empty() &&
                             value_.blanks == "\r";
    if ((!std::exchange(value_.has_begun, true) || starts_crlf) && byte == '\n') {
      value_.is_inline = false;
      value_.has_crlf = !std::exchange(value_.blanks, {}).empty();
      return;
    }
    if (!tag_.empty() && xml_tag_of(tag_ + byte) == XmlTag::kNone) release(parts);
    if (tag_.empty() && is_blank(byte))
      return (value_.run.empty() ? value_.blanks : value_.run).push_back(byte);
    const XmlTag tag = xml_tag_of(tag_ += byte);
    const bool is_scalar =
        (value_types() & (parameter::kText | parameter::kWord | parameter::kArray | parameter::kObject)) == 0;
    if (tag == XmlTag::kNone && is_scalar && is_end_tag(value_.first_tag)) {
      value_.stray = std::exchange(tag_, {});  // no number or constant holds a tag, so the value has ended
    } else if (tag == XmlTag::kNone) {
      release(parts);
    } else if (tag != XmlTag::kPartial) {
      take_tag(tag, parts);
    }
  }

  // Stray text is dropped if more of the call follows it soon. Otherwise it is content after the call.
  void take_stray(char byte, ReplyParts& parts) {
    constexpr std::size_t kMaxStrayBytes = 32;
    std::string& stray = value_.stray += byte;
    const std::size_t start = std::min(stray.rfind('<'), stray.size());
    const XmlTag tag = start < stray.size() ? xml_tag_of(stray.substr(start)) : XmlTag::kNone;
    if (tag == XmlTag::kKey || tag == XmlTag::kFunctionEnd || tag == XmlTag::kCallEnd) {
      tag_ = std::exchange(stray, {}).substr(start);
      take_tag(tag, parts);
    } else if (tag == XmlTag::kCall || tag == XmlTag::kFunction ||
               (tag == XmlTag::kPartial ? start : stray.size()) > kMaxStrayBytes) {
      tag_ = stray;
      end_value(parts);
      end_call(parts);
    }
  }

  void take_tag(XmlTag tag, ReplyParts& parts) {
    if (value_.is_in_example || (value_.last_tag == XmlTag::kFunction && tag == XmlTag::kKey)) {
      value_.has_example = true;
      value_.is_in_example = tag != XmlTag::kFunctionEnd;
      return release(parts);
    }
    // A repeated </parameter> may belong to a string value. After any other type it is dropped.
    if (tag == XmlTag::kValueEnd && tag == value_.last_tag && (value_types() & parameter::kText) == 0)
      return tag_.clear();
    const bool continues_run = tag == XmlTag::kKey ? value_.last_tag == XmlTag::kValueEnd
                                                   : is_end_tag(value_.last_tag) && tag > value_.last_tag;
    if (!continues_run && !value_.run.empty()) {
      std::string blanks = split_off_blanks(value_.run);
      std::string own = std::exchange(tag_, {});
      release(parts);
      value_.blanks = std::move(blanks);
      tag_ = std::move(own);
    }
    if (tag == XmlTag::kKey ? opens_next_value() : continues_run && run_is_markup()) {
      end_value(parts);
      if (tag == XmlTag::kFunctionEnd) tag_.clear();
      return tag == XmlTag::kKey ? begin_value(parts) : end_call(parts);
    }
    if (!is_end_tag(tag) && tag != XmlTag::kFunction) return release(parts);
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
    if (value_.first_tag == XmlTag::kValueEnd) return run_starts_line() || is_among('\n', value_.run);
    return run_starts_line() && !value_.has_example;
  }

  // Whether <parameter=key> starts the next value. Without a clear </parameter> first, the key must be new,
  // and declared if the current one is.
  bool opens_next_value() const {
    if (!value_.run.empty() && run_is_markup()) return true;
    if (value_.run.empty() && !run_starts_line()) return false;
    const std::string key = key_in_tag();
    return key != value_.key && !earlier_.contains(key) && (!value_.types || types_of(key));
  }

  parameter::Types value_types() const { return value_.types.value_or(parameter::kAny); }

  std::string key_in_tag() const {
    const std::size_t start = tag_.find('=') + 1;
    const std::string key = tag_.substr(start, tag_.size() - start - 1);
    return tool_ != nullptr && tool_->is_strict ? key : unquoted(key);
  }

  std::optional<parameter::Types> types_of(const std::string& key) const {
    return tool_ == nullptr ? std::nullopt : parameter::types_of(*tool_->parameters, key, earlier_);
  }

  void emit_name(ReplyParts& parts) {
    tool_ = rules_.find(name_);
    add_part(parts, ReplyPart::Kind::kCall, name_);
    write("{", parts);
  }

  void begin_value(ReplyParts& parts) {
    value_ = {.key = key_in_tag(), .types = types_of(key_in_tag())};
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
    value_.first_tag = value_.last_tag = XmlTag::kNone;
  }

  void end_value(ReplyParts& parts) {
    if (value_.blanks.ends_with('\n')) value_.blanks.pop_back();
    if (value_.has_crlf && value_.blanks.ends_with('\r')) value_.blanks.pop_back();
    add_to_value(value_.blanks, parts);
    write(value_.streams ? "\"" : parameter::to_json(value_.text, value_types()), parts);
    earlier_[value_.key] = value_.text.substr(0, kLongestXmlTag);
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
  bool has_open_tag_;
  State state_ = State::kName;
  std::string name_;
  const Tool* tool_ = nullptr;
  std::string tag_;  // the bytes that may become a tag
  Value value_;
  parameter::EarlierValues earlier_;
};

}  // namespace

std::unique_ptr<CallReader> read_xml_call(const ReplyRules& rules, bool has_open_tag) {
  return std::make_unique<XmlCall>(rules, has_open_tag);
}

}  // namespace forerun
