#pragma once

#include <cstddef>
#include <deque>
#include <string_view>
#include <vector>

namespace forerun {

// Remembers where each token of an answer lies in its text, so that a piece of the text can name its tokens.
class TokenSpans {
 public:
  // `bytes` are the token's own, and empty if it is not shown. `text` is what the detokenizer gave for it,
  // which may lack the start of a character, or have what earlier tokens began.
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
