#include "text/jinja/loop.h"

#include "base/fail.h"
#include "text/jinja/arguments.h"

namespace forerun::jinja {

bool Loop::reaches(int64_t index) {
  while (std::ssize(items_) <= index && tested_ < candidates_.size()) {
    const Value& candidate = candidates_[tested_++];
    if (condition_(candidate)) items_.push_back(candidate);
  }
  return index < std::ssize(items_);
}

void Loop::finish() {
  candidates_ = List();
  items_ = List();
  lease_.resize(0);
  condition_ = nullptr;
  finished_ = true;
}

Value Loop::attribute(const std::string& name) {
  if (finished_) fail("loop.{} is read after the loop has ended", name);
  if (name == "index0") return index_;
  if (name == "index") return index_ + 1;
  if (name == "first") return index_ == 0;
  if (name == "last") return !reaches(index_ + 1);
  if (name == "previtem" && index_ > 0) return items_[index_ - 1];
  if (name == "nextitem" && reaches(index_ + 1)) return items_[index_ + 1];
  if (name == "depth" || name == "depth0") return int64_t{name == "depth"};
  if (name == "cycle") {
    return make_callable("method", [index = index_](const Arguments& arguments) {
      if (arguments.positional.empty()) fail("loop.cycle needs at least one argument");
      return arguments.positional[index % arguments.positional.size()];
    });
  }
  if (name == "length" || name == "revindex" || name == "revindex0") {
    reaches(INT64_MAX);
    const int64_t length = std::ssize(items_);
    return name == "length" ? length : length - index_ - (name == "revindex0");
  }
  return Object::attribute(name);
}

}  // namespace forerun::jinja
