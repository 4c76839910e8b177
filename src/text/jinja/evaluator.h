#pragma once

#include "text/jinja/arguments.h"
#include "text/jinja/syntax.h"

namespace forerun::jinja {

// The variables of the template, of one loop iteration, of a macro call or of a captured block.
struct Scope {
  std::shared_ptr<Scope> parent;
  std::vector<std::pair<std::string, Value>> variables;

  Value get(const std::string& name) const;
  void set(const std::string& name, Value value);
};

// Evaluates the expressions of one rendering, and limits its recursion depth.
class Evaluator {
 public:
  Value evaluate(const Expression& expression, const Scope& scope);
  int line() const { return line_; }  // the template line being evaluated, for errors

  // A guard around one expression or statement: it charges a step, and counts the recursion depth.
  class Step {
   public:
    Step(Evaluator& evaluator, int line);
    ~Step() { --depth_; }

   private:
    int& depth_;
  };

 private:
  Value first_operand(const Expression& expression, const Scope& scope);
  Value compute(const Expression& expression, const Scope& scope);
  Value combine(const Expression& expression, const List& operands);
  Value invoke(const Expression& expression, const Scope& scope);

  int line_ = 1;
  int depth_ = 0;
};

}  // namespace forerun::jinja
