#include <algorithm>

#include "text/reply/call_finder.h"
#include "text/reply/harmony.h"
#include "text/reply/mark.h"
#include "text/reply/preamble_parser.h"

namespace forerun {
namespace {

// Separates the reasoning at the start from the answer. White space beside their opening marks is dropped.
class TaggedParser final : public ReplyParser {
 public:
  explicit TaggedParser(const ReplyRules& rules)
      : syntax_(*rules.syntax),
        think_open_(rules.thinking == Thinking::kMayOpen ? std::string_view(syntax_.think_open) : ""),
        content_open_(syntax_.content_open),
        state_(rules.thinking == Thinking::kIsOpen            ? State::kThinking
               : think_open_.empty() && content_open_.empty() ? State::kAnswer
                                                              : State::kStart),
        reasoning_(rules, ReplyPart::Kind::kReasoning),
        answer_(rules, ReplyPart::Kind::kContent) {}

  void flush(Ending ending, ReplyParts& parts) override {
    if (state_ == State::kStart) begin_answer(parts);
    if (state_ != State::kThinking) return answer_.flush(ending, parts);
    const std::string rest = think_close_.flush();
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
  enum class State { kStart, kThinking, kAfterMark, kAnswer };

  void take(char byte, ReplyParts& parts) override {
    if (state_ == State::kStart) return take_start(byte, parts);
    if (state_ == State::kThinking) return take_thinking(byte, parts);
    if (state_ == State::kAnswer) return answer_.take(byte, parts);
    if (is_blank(byte)) return;
    state_ = State::kStart;
    take_start(byte, parts);
  }

  void take_start(char byte, ReplyParts& parts) {
    (tag_.empty() && is_blank(byte) ? blanks_ : tag_) += byte;
    if (tag_.empty()) return;
    const MarkMatch thought = match_mark(think_open_, tag_);
    const MarkMatch content = match_mark(content_open_, tag_);
    if (thought.is_none() && content.is_none()) return begin_answer(parts);
    if (!thought.is_whole() && !content.is_whole()) return;
    state_ = thought.is_whole() ? State::kThinking : State::kAfterMark;
    if (!thought.is_whole()) content_open_ = {};
    think_open_ = {};
    blanks_ = tag_ = "";
  }

  void take_thinking(char byte, ReplyParts& parts) {
    std::string passed;
    const bool ends = think_close_.take(byte, syntax_.think_close, passed);
    add_reasoning(passed, parts);
    if (!ends) return;
    reasoning_.flush(Ending::kCut, parts);  // calls inside closed reasoning do not count
    state_ = State::kAfterMark;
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
  std::string_view think_open_;  // these two are empty once they can no longer come
  std::string_view content_open_;
  State state_;
  CallFinder reasoning_;
  CallFinder answer_;
  std::string blanks_;  // the white space at the start of the reply
  std::string tag_;     // the bytes after it that may become an opening mark
  TagScanner think_close_;
  bool has_reasoning_ = false;
};

}  // namespace

std::unique_ptr<ReplyParser> parse_reply(const ReplyRules& rules) {
  std::unique_ptr<ReplyParser> parser =
      rules.syntax->is_harmony ? harmony::parse(rules) : std::make_unique<TaggedParser>(rules);
  return rules.answer_opener == 0 ? std::move(parser) : hold_preamble(std::move(parser), rules.answer_opener);
}

}  // namespace forerun
