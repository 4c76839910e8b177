#pragma once

#include <functional>

#include "text/jinja/budget.h"
#include "text/jinja/value.h"

namespace forerun::jinja {

// The variable `loop`. Its condition is tested as late as Jinja does it, so it sees what the body has set.
class Loop : public Object {
 public:
  using Condition = std::function<bool(const Value&)>;
  Loop(List candidates, Condition condition)
      : lease_(2 * candidates.size() * sizeof(Value)),
        candidates_(std::move(candidates)),
        condition_(std::move(condition)) {}

  // Moves to the next item, the first time to the first. False if there is none.
  bool advance() { return reaches(++index_); }
  const Value& item() const { return items_[index_]; }
  // Lets go of the items and the condition: a namespace can keep the loop beyond its statement.
  void finish();

  const char* type_name() const override { return "loop"; }
  Value attribute(const std::string& name) override;

 private:
  bool reaches(int64_t index);

  Lease lease_;  // for both lists
  List candidates_;
  size_t tested_ = 0;
  Condition condition_;
  List items_;  // the candidates that have passed
  int64_t index_ = -1;
  bool finished_ = false;
};

}  // namespace forerun::jinja
