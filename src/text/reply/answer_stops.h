#pragma once

#include <memory>
#include <string>
#include <vector>

#include "text/reply/parser.h"
#include "text/stop_strings.h"

namespace forerun {

// Applies stop strings to a reply's answer but not to its reasoning. It runs its own ReplyParser ahead of the
// text that it passes on, to tell which bytes belong to the answer.
class AnswerStops {
 public:
  // `rules` must outlive this object.
  AnswerStops(std::vector<std::string> stops, const ReplyRules& rules);

  // As in StopStrings. If `may_stop` is false, the text is passed on without being searched.
  std::string push(std::string_view text, bool may_stop);
  std::string flush(bool may_stop);

  bool would_stop(std::string_view tail) const {
    return lookahead_ && !lookahead_->is_thinking() && stops_.would_stop(tail);
  }
  std::size_t reach() const { return stops_.reach(); }
  bool stopped() const { return stops_.stopped(); }
  const std::string& found() const { return stops_.found(); }

 private:
  std::string pass(std::string_view text, bool may_stop);

  StopStrings stops_;
  std::unique_ptr<ReplyParser> lookahead_;  // null without stop strings
  std::string undecided_;
};

}  // namespace forerun
