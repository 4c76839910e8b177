#include <algorithm>
#include <array>
#include <utility>

#include "text/reply/syntax.h"

namespace forerun {
namespace {

// Blanks beside marks are dropped.
class TaggedParser final : public ReplyParser {
 public:
  explicit TaggedParser(const ReplyRules& rules)
      : rules_(rules),
        syntax_(syntax_of(rules.form)),
        mark_(rules.tools.empty() ? "" : syntax_.call_open),
        state_(rules.thinking == Thinking::kIsOpen    ? State::kThinking
               : rules.thinking == Thinking::kMayOpen ? State::kStart
                                                      : State::kOpening) {}

  void flush(ReplyParts& parts) override;
  bool is_thinking() const override { return state_ == State::kThinking; }
  bool is_in_call() const override { return state_ == State::kCall && call_->has_name(); }

 private:
  enum class State { kStart, kThinking, kOpening, kContent, kNearCalls, kCall };

  void take(char byte, ReplyParts& parts) override;
  void take_start(char byte, ReplyParts& parts);
  void take_opening(char byte, ReplyParts& parts);
  void take_near_calls(char byte, ReplyParts& parts);
  void take_call(char byte, ReplyParts& parts);
  void add_reasoning(std::string_view text, ReplyParts& parts);
  void give_up(ReplyParts& parts);

  const ReplyRules& rules_;
  const Syntax& syntax_;
  std::string_view mark_;  // of calls, if there are tools
  State state_;
  MarkScanner scanner_;
  std::string held_;  // content, unless a mark or a call comes of it
  std::string tag_;
  std::unique_ptr<CallReader> call_;
  bool has_thought_ = false;
  bool has_reasoning_ = false;
};

void TaggedParser::flush(ReplyParts& parts) {
  if (state_ == State::kThinking) {
    const std::string rest = scanner_.flush(syntax_.think_close);
    if (!std::ranges::all_of(rest, is_blank)) add_reasoning(rest, parts);
  }
  if (is_in_call()) call_->flush(parts);
  give_up(parts);
  add_part(parts, ReplyPart::Kind::kContent, scanner_.flush(mark_));
}

void TaggedParser::take(char byte, ReplyParts& parts) {
  std::string passed;
  switch (state_) {
    case State::kStart:
      return take_start(byte, parts);
    case State::kThinking:
      has_thought_ = scanner_.take(byte, syntax_.think_close, passed);
      add_reasoning(passed, parts);
      if (!has_thought_) return;
      scanner_ = {};
      state_ = State::kOpening;
      return;
    case State::kOpening:
      return take_opening(byte, parts);
    case State::kContent:
      if (mark_.empty()) {
        passed = byte;
      } else if (scanner_.take(byte, mark_, passed)) {
        held_ = scanner_.flush(mark_);
        state_ = State::kNearCalls;
      }
      return add_part(parts, ReplyPart::Kind::kContent, passed);
    case State::kNearCalls:
      return take_near_calls(byte, parts);
    case State::kCall:
      return take_call(byte, parts);
  }
}

void TaggedParser::take_start(char byte, ReplyParts& parts) {
  (tag_.empty() && is_blank(byte) ? held_ : tag_) += byte;
  if (tag_ == syntax_.think_open) {
    held_ = tag_ = "";
    state_ = State::kThinking;
  } else if (!syntax_.think_open.starts_with(tag_)) {
    state_ = State::kOpening;
    push(std::exchange(tag_, {}), parts);
  }
}

void TaggedParser::add_reasoning(std::string_view text, ReplyParts& parts) {
  while (!has_reasoning_ && !text.empty() && is_blank(text[0])) text.remove_prefix(1);
  has_reasoning_ = has_reasoning_ || !text.empty();
  add_part(parts, ReplyPart::Kind::kReasoning, text);
}

void TaggedParser::take_opening(char byte, ReplyParts& parts) {
  if (is_blank(byte) && has_thought_) return;
  const char opener = mark_.empty() ? '{' : '<';
  const bool may_be_call = !rules_.tools.empty() && (mark_.empty() || rules_.form == ToolForm::kGranite) &&
                           (byte == opener || is_blank(byte));
  if (may_be_call && byte == opener) {
    state_ = State::kNearCalls;
    return take_near_calls(byte, parts);
  }
  held_ += byte;
  if (may_be_call) return;
  state_ = State::kContent;
  push(std::exchange(held_, {}), parts);
}

// After a mark or a call.
void TaggedParser::take_near_calls(char byte, ReplyParts& parts) {
  if (tag_.empty() && byte == '{') {
    call_ = read_json_call(rules_);
    state_ = State::kCall;
    return take_call(byte, parts);
  }
  if (tag_.empty() && (is_blank(byte) || std::string_view("[],;").find(byte) != std::string_view::npos)) {
    if (!held_.empty()) held_ += byte;
    return;
  }
  tag_ += byte;
  const std::array<std::string_view, 4> tags{mark_, kCallOpen, syntax_.call_close, syntax_.call_lead};
  if (std::ranges::count(tags, tag_) > 0) {
    if (tag_ == syntax_.call_lead) {
      call_ = syntax_.read_call(rules_);
      state_ = State::kCall;
    }
    if (!held_.empty() || tag_ != syntax_.call_close) held_ += tag_;
    tag_.clear();
  } else if (std::ranges::none_of(tags, [&](std::string_view tag) { return tag.starts_with(tag_); })) {
    give_up(parts);
  }
}

void TaggedParser::take_call(char byte, ReplyParts& parts) {
  const CallReader::Verdict verdict = call_->take(byte, parts);
  held_ += byte;
  if (call_->has_name()) held_.clear();
  if (verdict == CallReader::Verdict::kNoCall) give_up(parts);
  if (verdict != CallReader::Verdict::kEnded) return;
  ++whole_calls_;
  state_ = State::kNearCalls;
}

void TaggedParser::give_up(ReplyParts& parts) {
  add_part(parts, ReplyPart::Kind::kContent, held_ + tag_);
  held_ = tag_ = "";
  state_ = State::kContent;
}

}  // namespace

std::unique_ptr<ReplyParser> parse_tagged(const ReplyRules& rules) {
  return std::make_unique<TaggedParser>(rules);
}

}  // namespace forerun
