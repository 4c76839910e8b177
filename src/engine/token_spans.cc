#include "engine/token_spans.h"

#include <algorithm>

namespace forerun {

void TokenSpans::add(std::string_view bytes, std::string_view text) {
  const int token = tokens_++;
  decoded_ += text.size();
  if (bytes.empty()) return;
  // Decoding strips blanks and replaces invalid bytes, so the sizes of tokens alone would drift.
  const bool is_decoded = !text.empty() && (text.ends_with(bytes) || bytes.ends_with(text));
  end_ = is_decoded ? decoded_ : end_ + bytes.size();
  spans_.push_back({token, end_ - std::min(bytes.size(), end_), end_});
}

void TokenSpans::take(std::size_t begin, std::size_t end, std::vector<int>& tokens) {
  for (; !spans_.empty() && spans_.front().begin < end; spans_.pop_front()) {
    if (spans_.front().end > begin) tokens.push_back(spans_.front().token);
  }
}

}  // namespace forerun
