#include <algorithm>

#include "text/reply/call_finder.h"
#include "text/reply/syntax.h"

namespace forerun {
namespace {

// Separates the reasoning at the start from the answer. White space beside the think tags is dropped.
class TaggedParser final : public ReplyParser {
 public:
  explicit TaggedParser(const ReplyRules& rules)
      : syntax_(syntax_of(rules.form)),
        state_(rules.thinking == Thinking::kIsOpen    ? State::kThinking
               : rules.thinking == Thinking::kMayOpen ? State::kStart
                                                      : State::kAnswer),
        reasoning_(rules, ReplyPart::Kind::kReasoning),
        answer_(rules, ReplyPart::Kind::kContent) {}

  void flush(Ending ending, ReplyParts& parts) override {
    if (state_ == State::kStart) begin_answer(parts);
    if (state_ != State::kThinking) return answer_.flush(ending, parts);
    const std::string rest = think_close_.flush(syntax_.think_close);
    if (!std::ranges::all_of(rest, is_blank)) add_reasoning(rest, parts);
    reasoning_.flush(ending, parts);
  }

  bool is_thinking() const override { return state_ == State::kThinking; }
  bool is_in_call() const override { return answer_.is_in_call(); }
  int whole_calls() const override { return reasoning_.whole_calls() + answer_.whole_calls(); }
  std::size_t held_bytes() const override { return answer_.held_bytes(); }

  Region region() const override {
    return state_ == State::kAnswer  ? Region::kAnswer
           : state_ == State::kStart ? Region::kUndecided
                                     : Region::kAside;
  }

 private:
  enum class State { kStart, kThinking, kAfterThinking, kAnswer };

  void take(char byte, ReplyParts& parts) override {
    if (state_ == State::kStart) return take_start(byte, parts);
    if (state_ == State::kThinking) return take_thinking(byte, parts);
    if (!is_blank(byte)) state_ = State::kAnswer;
    if (state_ == State::kAnswer) answer_.take(byte, parts);
  }

  void take_start(char byte, ReplyParts& parts) {
    (tag_.empty() && is_blank(byte) ? blanks_ : tag_) += byte;
    if (tag_ == syntax_.think_open) {
      state_ = State::kThinking;
    } else if (!syntax_.think_open.starts_with(tag_)) {
      begin_answer(parts);
    }
  }

  void take_thinking(char byte, ReplyParts& parts) {
    std::string passed;
    const bool ends = think_close_.take(byte, syntax_.think_close, passed);
    add_reasoning(passed, parts);
    if (!ends) return;
    reasoning_.flush(Ending::kCut, parts);  // calls inside closed reasoning do not count
    state_ = State::kAfterThinking;
  }

  void add_reasoning(std::string_view text, ReplyParts& parts) {
    for (const char byte : text) {
      has_reasoning_ = has_reasoning_ || !is_blank(byte);
      if (has_reasoning_) reasoning_.take(byte, parts);
    }
  }

  void begin_answer(ReplyParts& parts) {
    state_ = State::kAnswer;
    push(blanks_ + tag_, parts);
  }

  const Syntax& syntax_;
  State state_;
  CallFinder reasoning_;
  CallFinder answer_;
  std::string blanks_;  // the white space at the start of the reply
  std::string tag_;     // the bytes after it that may become think_open
  TagScanner think_close_;
  bool has_reasoning_ = false;
};

}  // namespace

std::unique_ptr<ReplyParser> parse_tagged(const ReplyRules& rules) {
  return std::make_unique<TaggedParser>(rules);
}

}  // namespace forerun
