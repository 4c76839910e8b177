#include "text/stop_strings.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace forerun {

std::string StopStrings::push(std::string_view text) {
  if (stopped()) return {};
  held_ += text;
  // The stop that ends first wins, so that the result does not depend on how the stream is cut into pieces.
  std::pair first{std::string::npos, std::string::npos};  // end and start
  for (const std::string& stop : stops_) {
    if (const std::size_t start = held_.find(stop); start != std::string::npos)
      first = std::min(first, {start + stop.size(), start});
  }
  if (const auto [end, start] = first; start != std::string::npos) {
    found_ = held_.substr(start, end - start);
    return flush().substr(0, start);
  }

  const auto begins_a_stop = [&](std::size_t start) {
    const std::string_view tail = std::string_view(held_).substr(start);
    return std::ranges::any_of(stops_, [&](const std::string& stop) { return stop.starts_with(tail); });
  };
  std::size_t safe = 0;
  while (safe < held_.size() && !begins_a_stop(safe)) ++safe;
  std::string passed = held_.substr(0, safe);
  held_.erase(0, safe);
  return passed;
}

bool StopStrings::would_stop(std::string_view tail) const {
  if (tail.empty()) return false;
  const std::string text = (tail.size() < reach() ? held_ : "") + std::string(tail);
  return std::ranges::any_of(stops_,
                             [&](const std::string& stop) { return text.find(stop) != std::string::npos; });
}

std::size_t StopStrings::reach() const {
  std::size_t longest = 0;
  for (const std::string& stop : stops_) longest = std::max(longest, stop.size());
  return longest + kMaxCharacterBytes;
}

std::string StopStrings::flush() { return std::exchange(held_, {}); }

}  // namespace forerun
