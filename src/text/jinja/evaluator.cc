#include "text/jinja/evaluator.h"

#include "base/fail.h"
#include "text/jinja/access.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace forerun::jinja {
namespace {

using Type = Expression::Type;

constexpr int kMaxDepth = 1000;  // about a megabyte of stack

}  // namespace

Value Scope::get(const std::string& name) const {
  for (const Scope* scope = this; scope; scope = scope->parent.get()) {
    for (const auto& variable : scope->variables) {
      if (variable.first == name) return variable.second;
    }
  }
  return Value::undefined("'" + name + "' is undefined");
}

void Scope::set(const std::string& name, Value value) {
  for (auto& variable : variables) {
    if (variable.first == name) {
      variable.second = std::move(value);
      return;
    }
  }
  variables.emplace_back(name, std::move(value));
}

Evaluator::Step::Step(Evaluator& evaluator, int line) : depth_(evaluator.depth_) {
  evaluator.line_ = line;
  spend(kStepWork);
  if (++depth_ > kMaxDepth) fail("the template recurses deeper than {} levels", kMaxDepth);
}

Value Evaluator::evaluate(const Expression& expression, const Scope& scope) {
  const Step step(*this, expression.line);
  Value value = compute(expression, scope);
  // Charge for one pass over the value by its consumer. An arithmetic result was charged when it was made.
  if (expression.type != Type::kArithmetic) spend(value.own_size());
  return value;
}

// Skips the size charge for `list[i]` and `list|length`, or a loop would pay for all `messages` on each pass.
Value Evaluator::first_operand(const Expression& expression, const Scope& scope) {
  const Expression& operand = expression.operands[0];
  const bool is_constant_time =
      expression.type == Type::kItem || (expression.type == Type::kFilter && expression.name == "length");
  if (is_constant_time && operand.type == Type::kVariable) {
    if (Value value = scope.get(operand.name); value.is_array()) return value;
  }
  return evaluate(operand, scope);
}

Value Evaluator::compute(const Expression& expression, const Scope& scope) {
  const auto operand = [&](size_t i) {
    return i == 0 ? first_operand(expression, scope) : evaluate(expression.operands[i], scope);
  };
  switch (expression.type) {
    case Type::kLiteral:
      return expression.literal;
    case Type::kVariable:
    case Type::kCaptured:
      return scope.get(expression.name);
    case Type::kKeyword:
    case Type::kSpread:
      return operand(0);
    case Type::kNot:
      return !operand(0).is_true();
    case Type::kAnd:
    case Type::kOr: {
      Value left = operand(0);
      return left.is_true() == (expression.type == Type::kOr) ? left : operand(1);
    }
    case Type::kConditional:
      return operand(operand(0).is_true() ? 1 : 2);
    case Type::kComparison: {
      Value left = operand(0);
      for (size_t i = 1; i < expression.operands.size(); ++i) {
        Value right = operand(i);
        if (!compare(expression.operands[i].name, left, right)) return false;
        left = std::move(right);
      }
      return true;
    }
    case Type::kCall:
    case Type::kFilter:
    case Type::kTest:
      return invoke(expression, scope);
    default: {
      List operands;
      operands.reserve(expression.operands.size());
      for (size_t i = 0; i < expression.operands.size(); ++i) operands.push_back(operand(i));
      return combine(expression, operands);
    }
  }
}

// Evaluates the expressions that do not short-circuit, given all their operands.
Value Evaluator::combine(const Expression& expression, const List& operands) {
  line_ = expression.line;
  switch (expression.type) {
    case Type::kAttribute:
      return get_attribute(operands[0], expression.name);
    case Type::kItem:
      return get_item(operands[0], operands[1]);
    case Type::kSlice:
      return get_slice(operands[0], operands[1], operands[2], operands[3]);
    case Type::kArithmetic:
      return calculate(expression.name, operands[0], operands[1]);
    case Type::kSign:
      if (!operands[0].is_number()) operands[0].refuse("a number");
      return calculate("*", operands[0], int64_t{expression.name == "-" ? -1 : 1});
    case Type::kDict: {
      Dict entries;
      for (size_t i = 0; i < operands.size(); i += 2) put(entries, operands[i], operands[i + 1]);
      return entries;
    }
    default:
      return {operands, expression.type == Type::kTuple ? Kind::kTuple : Kind::kList};
  }
}

Value Evaluator::invoke(const Expression& expression, const Scope& scope) {
  const Value subject = first_operand(expression, scope);
  Arguments arguments;
  Lease spread;
  for (size_t i = 1; i < expression.operands.size(); ++i) {
    const Expression& argument = expression.operands[i];
    const Value value = evaluate(argument, scope);
    if (argument.type == Type::kKeyword) {
      arguments.named.emplace_back(argument.name, value);
    } else if (argument.type != Type::kSpread) {
      arguments.positional.push_back(value);
    } else if (argument.name == "*") {
      for (const Value& item : value.iterate()) arguments.positional.push_back(item);
      check_size(sizeof(Value), arguments.positional.size());
    } else {
      for (const auto& [name, item] : value.entries()) arguments.named.emplace_back(name.text(), item);
    }
    spread.resize((arguments.positional.size() + 2 * arguments.named.size()) * sizeof(Value));
  }
  line_ = expression.line;
  if (expression.type == Type::kFilter) return apply_filter(expression.name, subject, arguments);
  if (expression.type == Type::kTest) return apply_test(expression.name, subject, arguments);
  if (subject.is(Kind::kMethod)) return call_method(subject.items()[0], subject.items()[1].text(), arguments);
  return subject.object().call(arguments);
}

}  // namespace forerun::jinja
