#pragma once

#include <cstddef>
#include <deque>
#include <string_view>
#include <vector>

namespace forerun {

// Maps each output token to its byte range in the text, so that a piece of text can list its tokens.
class TokenSpans {
 public:
  // `bytes` are the token's own, or empty if it is hidden. `text` is the detokenizer's output for it, which
  // may hold back an incomplete character or complete one that earlier tokens began.
  void add(std::string_view bytes, std::string_view text);
  // Appends the indexes of the tokens that overlap these bytes of the text. Ranges must ascend, and a token
  // is given only once.
  void take(std::size_t begin, std::size_t end, std::vector<int>& tokens);

 private:
  struct Span {
    int token;
    std::size_t begin;
    std::size_t end;
  };

  std::deque<Span> spans_;
  int tokens_ = 0;
  std::size_t decoded_ = 0;
  std::size_t end_ = 0;  // of the last token
};

}  // namespace forerun
