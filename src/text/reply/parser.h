#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "text/reply/call_reader.h"

namespace forerun {

// Takes an answer apart into reasoning, content and tool calls. It works a byte at a time, so the parts join
// to the same whole however the text is cut. Blanks beside marks are dropped, and what only looked like a
// call is content.
class ReplyParser {
 public:
  explicit ReplyParser(std::shared_ptr<const ReplyRules> rules);

  void push(std::string_view text, ReplyParts& parts);
  // Ends the answer, and gives what was held back.
  void flush(ReplyParts& parts);

  bool is_thinking() const { return state_ == State::kThinking; }
  bool is_in_call() const { return state_ == State::kCall && call_->has_name(); }
  int whole_calls() const { return whole_calls_; }

 private:
  enum class State { kStart, kThinking, kOpening, kContent, kNearCalls, kCall };

  void take(char byte, ReplyParts& parts);
  void take_start(char byte, ReplyParts& parts);
  void take_opening(char byte, ReplyParts& parts);
  void take_near_calls(char byte, ReplyParts& parts);
  void take_call(char byte, ReplyParts& parts);
  void add_reasoning(std::string_view text, ReplyParts& parts);
  void give_up(ReplyParts& parts);

  std::shared_ptr<const ReplyRules> rules_;
  std::string_view mark_;  // of calls, if there are tools
  State state_;
  MarkScanner scanner_;
  std::string held_;  // content, unless a mark or a call comes of it
  std::string tag_;
  std::unique_ptr<CallReader> call_;
  int whole_calls_ = 0;
  bool has_thought_ = false;
  bool has_reasoning_ = false;
};

}  // namespace forerun
