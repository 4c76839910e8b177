#include <algorithm>
#include <array>
#include <sstream>

#include "io/json_scanner.h"
#include "text/reply/harmony.h"

namespace forerun::harmony {
namespace {

using Kind = ReplyPart::Kind;

constexpr std::size_t kLongestHeader = 512;  // in bytes, with a tool's name

struct Header {
  Kind kind = Kind::kContent;
  std::string function;
  bool says_more = false;  // than a role, a channel and a type
};

// A word may be cut short.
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
    if (word.starts_with(kToFunction)) header.function = word.substr(kToFunction.size());
    if (std::ranges::none_of(kWords, [&](std::string_view known) { return known.starts_with(word); }))
      header.says_more = true;
  }
  return header;
}

// Whether it starts with a mark or a recipient, after the mark that ended the last message.
bool may_be_header(std::string_view text) {
  for (const std::string_view end : {kEnd, kReturn, kCall}) {
    if (text.starts_with(end)) text.remove_prefix(end.size());
  }
  while (!text.empty() && is_blank(text[0])) text.remove_prefix(1);
  return std::ranges::any_of(std::array<std::string_view, 2>{"<|", "to="}, [&](std::string_view start) {
    return text.starts_with(start) || start.starts_with(text);
  });
}

// A header that is not understood stays in the text.
class MessageParser final : public ReplyParser {
 public:
  explicit MessageParser(const ReplyRules& rules)
      : has_tools_(!rules.tools.empty()),
        state_(rules.thinking == Thinking::kMayOpen ? State::kHeader : State::kBody),
        kind_(rules.thinking == Thinking::kIsOpen ? Kind::kReasoning : Kind::kContent) {}

  bool is_thinking() const override { return state_ == State::kBody && kind_ == Kind::kReasoning; }
  bool is_in_call() const override { return state_ == State::kBody && kind_ == Kind::kArguments; }

  void flush(ReplyParts& parts) override {
    if (state_ == State::kBody || read_header(held_).says_more) give_up(parts);
  }

 private:
  enum class State { kHeader, kBeforeArguments, kBody };

  void take(char byte, ReplyParts& parts) override {
    if (state_ == State::kBody) return take_body(byte, parts);
    if (state_ == State::kHeader) return take_header(byte, parts);
    if (is_blank(byte)) return held_.push_back(byte);
    if (byte == '{') {
      add_part(parts, Kind::kCall, read_header(std::exchange(held_, {})).function);
      arguments_ = {};
      begin_body(Kind::kArguments);
    } else {
      give_up(parts);
    }
    take_body(byte, parts);
  }

  void take_header(char byte, ReplyParts& parts) {
    held_ += byte;
    if (held_.size() > kLongestHeader || !may_be_header(held_)) return give_up(parts);
    if (!held_.ends_with(kMessage)) return;
    const Header header = read_header(held_);
    begin_body(header.kind);
    if (has_tools_ && !header.function.empty()) {
      state_ = State::kBeforeArguments;
    } else if (header.says_more) {
      write(std::exchange(held_, {}), parts);
    } else {
      held_.clear();
    }
  }

  void take_body(char byte, ReplyParts& parts) {
    if (byte == '<') write(std::exchange(held_, {}), parts);
    held_ += byte;
    const bool is_quoted = kind_ == Kind::kArguments && !arguments_.take(byte);
    const auto* mark =
        std::ranges::find_if(kBreaks, [&](std::string_view each) { return each.starts_with(held_); });
    if (is_quoted || mark == std::end(kBreaks)) write(std::exchange(held_, {}), parts);
    const bool ends_call = kind_ == Kind::kArguments && arguments_.depth() == 0;
    if (!ends_call && (held_.empty() || held_ != *mark)) return;
    whole_calls_ += ends_call;
    if (kind_ == Kind::kArguments || held_ == kEnd) kind_ = Kind::kContent;
    state_ = State::kHeader;
  }

  void begin_body(Kind kind) {
    state_ = State::kBody;
    kind_ = kind;
    needs_newline_ = kind != Kind::kArguments && has_text_[kind == Kind::kReasoning];
  }

  // Messages of one kind are joined by a newline.
  void write(std::string_view text, ReplyParts& parts) {
    if (text.empty()) return;
    if (std::exchange(needs_newline_, false)) add_part(parts, kind_, "\n");
    if (kind_ != Kind::kArguments) has_text_[kind_ == Kind::kReasoning] = true;
    add_part(parts, kind_, text);
  }

  void give_up(ReplyParts& parts) {
    state_ = State::kBody;
    write(std::exchange(held_, {}), parts);
  }

  bool has_tools_;
  State state_;
  Kind kind_;
  std::string held_;  // a header, or in a body the start of a mark
  JsonScanner arguments_;
  std::array<bool, 2> has_text_{};  // content, reasoning
  bool needs_newline_ = false;
};

}  // namespace

std::unique_ptr<ReplyParser> parse(const ReplyRules& rules) { return std::make_unique<MessageParser>(rules); }

}  // namespace forerun::harmony
