#include "text/reply/preamble_parser.h"

#include <algorithm>
#include <utility>

namespace forerun {
namespace {

class PreambleParser final : public ReplyParser {
 public:
  PreambleParser(std::unique_ptr<ReplyParser> parser, char opener)
      : parser_(std::move(parser)), opener_(opener) {}

  void flush(Ending ending, ReplyParts& parts) override {
    ReplyParts given;
    parser_->flush(ending, given);
    pass(given, parts);
    release(Kind::kContent, parts);
  }

  bool is_thinking() const override { return parser_->is_thinking(); }
  bool is_in_call() const override { return parser_->is_in_call(); }
  int whole_calls() const override { return parser_->whole_calls(); }
  Region region() const override { return parser_->region(); }
  std::size_t held_bytes() const override { return taken_ - content_end_; }

 private:
  using Kind = ReplyPart::Kind;

  void take(char byte, ReplyParts& parts) override {
    ReplyParts given;
    parser_->push({&byte, 1}, given);
    ++taken_;
    pass(given, parts);
  }

  void pass(ReplyParts& given, ReplyParts& parts) {
    for (auto& [kind, text] : given) {
      has_reasoning_ = has_reasoning_ || kind == Kind::kReasoning;
      if (kind == Kind::kCall) release(Kind::kContent, parts);
      if (kind == Kind::kContent) content_end_ = taken_ - parser_->held_bytes();
      if (kind == Kind::kContent && is_holding_) {
        const std::size_t start = std::min(text.find(opener_), text.size());
        preamble_ += text.substr(0, start);
        if (!text.erase(0, start).empty()) release(Kind::kReasoning, parts);
      }
      add_part(parts, kind, text);
    }
  }

  void release(Kind kind, ReplyParts& parts) {
    is_holding_ = false;
    if (kind == Kind::kReasoning) {
      split_off_blanks(preamble_);
      if (has_reasoning_ && !preamble_.empty()) preamble_.insert(0, "\n");
    }
    add_part(parts, kind, std::exchange(preamble_, {}));
  }

  std::unique_ptr<ReplyParser> parser_;
  char opener_;
  std::string preamble_;
  std::size_t taken_ = 0;        // the bytes of the answer so far
  std::size_t content_end_ = 0;  // the offset in the answer at which the latest content ends
  bool is_holding_ = true;
  bool has_reasoning_ = false;
};

}  // namespace

std::unique_ptr<ReplyParser> hold_preamble(std::unique_ptr<ReplyParser> parser, char opener) {
  return std::make_unique<PreambleParser>(std::move(parser), opener);
}

}  // namespace forerun
