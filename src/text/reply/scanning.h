#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "forerun/request.h"
#include "io/blanks.h"

// Small pieces that the reply parsers share.
namespace forerun {

using ReplyParts = std::vector<ReplyPart>;

// Why an answer ended. kByModel is EOS; kCut is max_tokens, an error, or a request's stop string or token.
enum class Ending { kByModel, kCut };

// A backtick after one of these opens a code span, so a call's tag right after it is only quoted.
inline constexpr std::string_view kBeforeCodeSpan = " \n(";

// Removes the blanks at the end of `text`, and returns them.
inline std::string split_off_blanks(std::string& text) {
  std::string blanks = text.substr(text.find_last_not_of(kBlanks) + 1);
  text.resize(text.size() - blanks.size());
  return blanks;
}

// Appends text to the last part if that has the same kind, or else starts a new part. A call always does.
inline void add_part(ReplyParts& parts, ReplyPart::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (parts.empty() || parts.back().kind != kind || kind == ReplyPart::Kind::kCall) parts.push_back({kind});
  parts.back().text += text;
}

// Scans a stream for a tag, and holds back the blanks before it.
class TagScanner {
 public:
  // Appends to `passed` the bytes that cannot belong to the tag. Returns whether `byte` completes the tag.
  bool take(char byte, std::string_view tag, std::string& passed) {
    for (start_ += byte; !tag.starts_with(start_); start_.erase(0, 1)) {
      blanks_ += start_[0];
      if (!is_blank(start_[0])) passed += std::exchange(blanks_, {});
    }
    return start_ == tag;
  }

  // Returns what is held back, and resets the scanner.
  std::string flush() { return std::exchange(blanks_, {}) + std::exchange(start_, {}); }

 private:
  std::string blanks_;
  std::string start_;  // the bytes that may become the tag
};

}  // namespace forerun
