#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace forerun {

// Passes a stream of text on, up to the first stop string that it completes.
class StopStrings {
 public:
  // An empty string is no stop.
  explicit StopStrings(std::vector<std::string> stops) : stops_(std::move(stops)) { std::erase(stops_, ""); }

  // The text that can no longer be part of a stop string. Nothing comes after a stop.
  std::string push(std::string_view text);
  // Ends the stream, and returns what was held back.
  std::string flush();

  // Whether pushing a text that ends in `tail` would stop, given that it would not without its last
  // character. `tail` is that whole text, or at least reach() bytes of it.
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
