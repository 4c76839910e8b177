#include "text/reply/parser.h"

#include <algorithm>
#include <array>
#include <utility>

namespace forerun {

ReplyParser::ReplyParser(std::shared_ptr<const ReplyRules> rules)
    : rules_(std::move(rules)),
      mark_(rules_->tools.empty() ? "" : mark_of(rules_->form)),
      state_(rules_->thinking == Thinking::kIsOpen    ? State::kThinking
             : rules_->thinking == Thinking::kMayOpen ? State::kStart
                                                      : State::kOpening) {}

void ReplyParser::push(std::string_view text, ReplyParts& parts) {
  for (const char byte : text) take(byte, parts);
}

void ReplyParser::flush(ReplyParts& parts) {
  if (state_ == State::kThinking) {
    const std::string rest = scanner_.flush(kThinkClose);
    if (!std::ranges::all_of(rest, is_blank)) add_reasoning(rest, parts);
  }
  give_up(parts);
  add_part(parts, ReplyPart::Kind::kContent, scanner_.flush(mark_));
}

void ReplyParser::take(char byte, ReplyParts& parts) {
  std::string passed;
  switch (state_) {
    case State::kStart:
      return take_start(byte, parts);
    case State::kThinking:
      has_thought_ = scanner_.take(byte, kThinkClose, passed);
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

void ReplyParser::take_start(char byte, ReplyParts& parts) {
  (tag_.empty() && is_blank(byte) ? held_ : tag_) += byte;
  if (tag_ == kThinkOpen) {
    held_ = tag_ = "";
    state_ = State::kThinking;
  } else if (!kThinkOpen.starts_with(tag_)) {
    state_ = State::kOpening;
    push(std::exchange(tag_, {}), parts);
  }
}

void ReplyParser::add_reasoning(std::string_view text, ReplyParts& parts) {
  while (!has_reasoning_ && !text.empty() && is_blank(text[0])) text.remove_prefix(1);
  has_reasoning_ = has_reasoning_ || !text.empty();
  add_part(parts, ReplyPart::Kind::kReasoning, text);
}

void ReplyParser::take_opening(char byte, ReplyParts& parts) {
  if (is_blank(byte) && has_thought_) return;
  const char opener = mark_.empty() ? '{' : '<';
  const bool may_be_call = !rules_->tools.empty() && (mark_.empty() || rules_->form == ToolForm::kGranite) &&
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
void ReplyParser::take_near_calls(char byte, ReplyParts& parts) {
  constexpr std::string_view kFunction = "<function=";
  if (tag_.empty() && byte == '{') {
    call_ = read_json_call(*rules_);
    state_ = State::kCall;
    return take_call(byte, parts);
  }
  if (tag_.empty() && (is_blank(byte) || std::string_view("[],;").find(byte) != std::string_view::npos)) {
    if (!held_.empty()) held_ += byte;
    return;
  }
  tag_ += byte;
  const std::array<std::string_view, 4> tags{mark_, kCallOpen, "</tool_call>", kFunction};
  if (std::ranges::count(tags, tag_) > 0) {
    if (tag_ == kFunction) {
      call_ = read_xml_call(*rules_);
      state_ = State::kCall;
    }
    if (!held_.empty() || tag_ != "</tool_call>") held_ += tag_;
    tag_.clear();
  } else if (std::ranges::none_of(tags, [&](std::string_view tag) { return tag.starts_with(tag_); })) {
    give_up(parts);
  }
}

void ReplyParser::take_call(char byte, ReplyParts& parts) {
  const CallReader::Verdict verdict = call_->take(byte, parts);
  held_ += byte;
  if (call_->has_name()) held_.clear();
  if (verdict == CallReader::Verdict::kNoCall) give_up(parts);
  if (verdict != CallReader::Verdict::kEnded) return;
  ++whole_calls_;
  state_ = State::kNearCalls;
}

void ReplyParser::give_up(ReplyParts& parts) {
  add_part(parts, ReplyPart::Kind::kContent, held_ + tag_);
  held_ = tag_ = "";
  state_ = State::kContent;
}

}  // namespace forerun
