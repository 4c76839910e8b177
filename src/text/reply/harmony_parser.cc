#include <algorithm>
#include <array>
#include <sstream>

#include "text/reply/harmony.h"
#include "text/reply/json_repair.h"
#include "text/reply/markdown_code.h"

namespace forerun::harmony {
namespace {

using Kind = ReplyPart::Kind;

constexpr std::size_t kLongestHeader = 512;  // in bytes, including a tool's name

struct Header {
  Kind kind = Kind::kContent;
  std::string recipient;
  bool is_final = false;
  bool has_unknown_words = false;  // it has words other than a role, a channel and a content type
};

// The header may be incomplete, so a prefix of a known word counts as known.
Header read_header(std::string text) {
  constexpr std::string_view kWords[] = {"assistant", "analysis", "commentary", "final", "json", "JSON"};
  for (const std::string_view mark : {kStart, kChannel, kConstrain, kMessage, kEnd, kReturn, kCall}) {
    for (std::size_t at = 0; (at = text.find(mark, at)) != std::string::npos;)
      text.replace(at, mark.size(), " ");
  }
  Header header;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (word == "analysis") header.kind = Kind::kReasoning;
    if (word == "commentary" || word == "final") header.kind = Kind::kContent;
    if (word == "final") header.is_final = true;
    if (word.starts_with("to=")) header.recipient = word;
    if (std::ranges::none_of(kWords, [&](std::string_view known) { return known.starts_with(word); }))
      header.has_unknown_words = true;
  }
  return header;
}

// Whether `text` may start with a special token or "to=", ignoring the token that ended the last message.
bool may_be_header(std::string_view text) {
  for (const std::string_view end : {kEnd, kReturn, kCall}) {
    if (text.starts_with(end)) text.remove_prefix(end.size());
  }
  while (!text.empty() && is_blank(text[0])) text.remove_prefix(1);
  return std::ranges::any_of(std::array<std::string_view, 2>{"<|", "to="}, [&](std::string_view start) {
    return text.starts_with(start) || start.starts_with(text);
  });
}

// Parses Harmony messages. A header that is not understood is kept as text.
class MessageParser final : public ReplyParser {
 public:
  explicit MessageParser(const ReplyRules& rules)
      : rules_(rules),
        state_(rules.thinking == Thinking::kMayOpen ? State::kHeader : State::kBody),
        kind_(rules.thinking == Thinking::kIsOpen ? Kind::kReasoning : Kind::kContent) {}

  bool is_thinking() const override { return state_ == State::kBody && kind_ == Kind::kReasoning; }
  bool is_in_call() const override { return state_ == State::kArguments; }
  int whole_calls() const override { return whole_calls_; }
  Region region() const override { return region_; }
  std::size_t held_bytes() const override { return held_.size(); }

  void flush(Ending /*ending*/, ReplyParts& parts) override {
    if (state_ == State::kArguments) {
      add_part(parts, Kind::kArguments, arguments_.flush());
    } else if (state_ == State::kBody || read_header(held_).has_unknown_words) {
      give_up(parts);
    }
  }

 private:
  enum class State { kHeader, kBeforeArguments, kArguments, kBody };

  void take(char byte, ReplyParts& parts) override {
    region_ = Region::kUndecided;
    if (state_ == State::kBody) return take_body(byte, parts);
    if (state_ == State::kArguments) return take_arguments(byte, parts);
    // The arguments may also follow a header that lacks its <|message|>.
    if (const std::string name = byte == '{' ? function_of(read_header(held_)) : ""; !name.empty())
      return begin_call(name, parts);
    if (state_ == State::kHeader) return take_header(byte, parts);
    if (is_blank(byte)) return held_.push_back(byte);
    give_up(parts);
    take_body(byte, parts);
  }

  // The tool that the message calls, or empty. A recipient without "functions." must be a non-strict tool.
  std::string function_of(const Header& header) const {
    if (rules_.tools.empty() || header.recipient.empty()) return "";
    if (header.recipient.starts_with(kToFunction)) return header.recipient.substr(kToFunction.size());
    const Tool* tool = rules_.find(header.recipient.substr(header.recipient.find('=') + 1));
    return tool != nullptr && !tool->is_strict ? tool->name : "";
  }

  void take_header(char byte, ReplyParts& parts) {
    held_ += byte;
    if (held_.size() > kLongestHeader || !may_be_header(held_)) return give_up(parts);
    if (!held_.ends_with(kMessage)) return;
    const Header header = read_header(held_);
    begin_body(header);
    if (!function_of(header).empty()) {
      state_ = State::kBeforeArguments;
    } else if (header.has_unknown_words) {
      write(std::exchange(held_, {}), parts);
    } else {
      held_.clear();
      region_ = Region::kAside;
    }
  }

  void begin_call(const std::string& name, ReplyParts& parts) {
    add_part(parts, Kind::kCall, name);
    held_.clear();
    arguments_ = JsonRepair({std::begin(kBreaks), std::end(kBreaks)});
    state_ = State::kArguments;
    take_arguments('{', parts);
    region_ = Region::kAside;
  }

  void take_arguments(char byte, ReplyParts& parts) {
    std::string json;
    const bool ends = arguments_.take(byte, json);
    add_part(parts, Kind::kArguments, json);
    region_ = Region::kAnswer;
    if (!ends) return;
    ++whole_calls_;
    held_ = arguments_.end_tag();
    kind_ = Kind::kContent;
    needs_newline_ = false;
    state_ = State::kHeader;
  }

  void take_body(char byte, ReplyParts& parts) {
    if (byte == '<') write(std::exchange(held_, {}), parts);
    held_ += byte;
    // No message follows the final one, so a special token in its Markdown code is only quoted.
    code_.take(byte);
    const auto* mark =
        std::ranges::find_if(kBreaks, [&](std::string_view each) { return each.starts_with(held_); });
    if (mark == std::end(kBreaks) || (is_final_ && code_.is_open()))
      return write(std::exchange(held_, {}), parts);
    if (held_ != *mark) return;
    if (held_ == kEnd) kind_ = Kind::kContent;
    state_ = State::kHeader;
  }

  void begin_body(const Header& header) {
    state_ = State::kBody;
    kind_ = header.kind;
    is_final_ = header.is_final;
    code_ = {};
    needs_newline_ = has_text_[kind_ == Kind::kReasoning];
  }

  // Messages of one kind are joined by a newline.
  void write(std::string_view text, ReplyParts& parts) {
    if (text.empty()) return;
    if (std::exchange(needs_newline_, false)) add_part(parts, kind_, "\n");
    has_text_[kind_ == Kind::kReasoning] = true;
    region_ = kind_ == Kind::kReasoning ? Region::kAside : Region::kAnswer;
    add_part(parts, kind_, text);
  }

  void give_up(ReplyParts& parts) {
    state_ = State::kBody;
    write(std::exchange(held_, {}), parts);
  }

  const ReplyRules& rules_;
  State state_;
  Kind kind_;
  std::string held_;  // a header, or in a body the start of a special token
  JsonRepair arguments_;
  MarkdownCode code_;
  std::array<bool, 2> has_text_{};  // whether any content, and any reasoning, has been written
  bool needs_newline_ = false;
  bool is_final_ = false;
  int whole_calls_ = 0;
  Region region_ = Region::kUndecided;
};

}  // namespace

std::unique_ptr<ReplyParser> parse(const ReplyRules& rules) { return std::make_unique<MessageParser>(rules); }

}  // namespace forerun::harmony
