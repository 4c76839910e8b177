#pragma once

#include <functional>

#include "text/jinja/budget.h"
#include "text/jinja/value.h"

namespace forerun::jinja {

// Jinja's `loop` variable. As in Jinja, the loop's `if` is tested lazily, so it sees what the body has set.
class Loop : public Object {
 public:
  using Condition = std::function<bool(const Value&)>;
  Loop(List candidates, Condition condition)
      : lease_(2 * candidates.size() * sizeof(Value)),
        candidates_(std::move(candidates)),
        condition_(std::move(condition)) {}

  // Moves to the next item; the first call moves to the first. False at the end.
  bool advance() { return reaches(++index_); }
  const Value& item() const { return items_[index_]; }
  // Frees the items and the condition, since a namespace can keep this object alive after the loop.
  void finish();

  const char* type_name() const override { return "loop"; }
  Value attribute(const std::string& name) override;

 private:
  bool reaches(int64_t index);  // whether item `index` exists; tests candidates until it is known

  Lease lease_;  // covers candidates_ and items_
  List candidates_;
  size_t tested_ = 0;
  Condition condition_;
  List items_;  // the candidates that have passed the condition
  int64_t index_ = -1;
  bool finished_ = false;
};

}  // namespace forerun::jinja
