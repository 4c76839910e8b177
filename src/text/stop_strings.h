#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace forerun {

// Passes a stream of text through, up to the first stop string.
class StopStrings {
 public:
  // Empty strings are ignored.
  explicit StopStrings(std::vector<std::string> stops) : stops_(std::move(stops)) { std::erase(stops_, ""); }

  // Returns the text that can no longer be part of a stop string. After a stop, it returns nothing.
  std::string push(std::string_view text);
  // Ends the stream, and returns what was held back.
  std::string flush();

  // Whether pushing a text that ends in `tail` would hit a stop string, given that the text without its last
  // character would not. `tail` is that whole text, or at least its last reach() bytes.
  bool would_stop(std::string_view tail) const;
  std::size_t reach() const;

  bool empty() const { return stops_.empty(); }
  bool stopped() const { return !found_.empty(); }
  const std::string& found() const { return found_; }

 private:
  std::vector<std::string> stops_;
  std::string held_;
  std::string found_;
};

}  // namespace forerun
