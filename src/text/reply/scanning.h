#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "forerun/request.h"

namespace forerun {

using ReplyParts = std::vector<ReplyPart>;

// kByModel is an end token. kCut is max_tokens, an error, or a stop string or stop token of the request.
enum class Ending { kByModel, kCut };

inline constexpr std::string_view kReplyBlanks = " \n\t\r";

// A backtick after one of these opens a code span, so a call's tag right after it is only quoted.
inline constexpr std::string_view kBeforeCodeSpan = " \n(";

inline bool is_among(char byte, std::string_view bytes) { return bytes.find(byte) != std::string_view::npos; }
inline bool is_blank(char byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }

// Removes the blanks at the end of `text`, and returns them.
inline std::string split_off_blanks(std::string& text) {
  std::string blanks = text.substr(text.find_last_not_of(kReplyBlanks) + 1);
  text.resize(text.size() - blanks.size());
  return blanks;
}

// Joins the text to the last part, if that is of its kind.
inline void add_part(ReplyParts& parts, ReplyPart::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (parts.empty() || parts.back().kind != kind || kind == ReplyPart::Kind::kCall) parts.push_back({kind});
  parts.back().text += text;
}

// Looks for a mark that has no blank and no second '<', and holds back the blanks before it.
class MarkScanner {
 public:
  // Adds to `passed` what cannot belong to the mark. Returns whether the byte completes it.
  bool take(char byte, std::string_view mark, std::string& passed) {
    if (byte != mark[matched_] && matched_ > 0) passed += flush(mark);
    if (byte == mark[matched_]) return ++matched_ == mark.size();
    blanks_ += byte;
    if (!is_blank(byte)) passed += flush(mark);
    return false;
  }

  // What is held back.
  std::string flush(std::string_view mark) {
    return std::exchange(blanks_, {}).append(mark.substr(0, std::exchange(matched_, 0)));
  }

 private:
  std::string blanks_;
  std::size_t matched_ = 0;
};

}  // namespace forerun
