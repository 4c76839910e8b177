#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace forerun::bpe {

// Many short strings, back to back in one buffer.
class StringList {
 public:
  void push_back(std::string_view text) {
    bytes_ += text;
    bounds_.push_back(bytes_.size());
  }

  size_t size() const { return bounds_.size() - 1; }

  std::string_view operator[](size_t index) const {
    return {bytes_.data() + bounds_[index], bounds_[index + 1] - bounds_[index]};
  }

 private:
  std::string bytes_;
  std::vector<size_t> bounds_{0};
};

}  // namespace forerun::bpe
