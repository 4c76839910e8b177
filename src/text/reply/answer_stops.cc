#include "text/reply/answer_stops.h"

#include <utility>

namespace forerun {

AnswerStops::AnswerStops(std::vector<std::string> stops, const ReplyRules& rules)
    : stops_(std::move(stops)), lookahead_(stops_.empty() ? nullptr : parse_reply(rules)) {}

std::string AnswerStops::push(std::string_view text, bool may_stop) {
  if (!lookahead_) return std::string(text);
  std::string passed;
  std::string answer;  // searched in one piece, which is much cheaper than by the byte
  for (const char byte : text) {
    ReplyParts unused;
    lookahead_->push({&byte, 1}, unused);
    undecided_ += byte;
    if (lookahead_->region() == ReplyParser::Region::kAnswer) {
      answer += std::exchange(undecided_, {});
    } else if (lookahead_->region() == ReplyParser::Region::kAside) {
      if (!answer.empty()) passed += pass(std::exchange(answer, {}), may_stop);
      passed += pass(std::exchange(undecided_, {}), false);
    }
  }
  return passed + pass(answer, may_stop);
}

std::string AnswerStops::flush(bool may_stop) {
  if (!lookahead_) return "";
  ReplyParts unused;
  lookahead_->flush(Ending::kCut, unused);
  const std::string passed =
      pass(std::exchange(undecided_, {}), may_stop && lookahead_->region() == ReplyParser::Region::kAnswer);
  return passed + stops_.flush();
}

std::string AnswerStops::pass(std::string_view text, bool may_stop) {
  if (stopped() || text.empty()) return "";
  return may_stop ? stops_.push(text) : stops_.flush().append(text);
}

}  // namespace forerun
