#include "text/jinja/renderer.h"

#include "base/fail.h"
#include "text/jinja/budget.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/globals.h"
#include "text/jinja/lexer.h"
#include "text/jinja/loop.h"
#include "text/jinja/print.h"

namespace forerun::jinja {
namespace {

using Type = Statement::Type;
using ScopePtr = std::shared_ptr<Scope>;

enum class Flow { kNormal, kBreak, kContinue };

ScopePtr inside(const ScopePtr& parent) { return std::make_shared<Scope>(Scope{parent}); }

// The output buffer of the template, of a macro call or of a captured block.
struct Output {
  std::string text;
  Lease lease;
};

void write(const Value& value, Output& out) {
  check_size(out.text.append(str(value)).size());
  out.lease.resize(out.text.size());
}

class Renderer : public Evaluator {
 public:
  Flow run(const Block& block, const ScopePtr& scope, Output& out) {
    for (const Statement& statement : block) {
      if (const Flow flow = run(statement, scope, out); flow != Flow::kNormal) return flow;
    }
    return Flow::kNormal;
  }

 private:
  // A macro closes over its defining scope. That scope owns the macro, so the pointer to it is weak.
  Value make_macro(const Statement& definition, const ScopePtr& home) {
    return make_callable("macro", [&, weak_home = std::weak_ptr(home)](const Arguments& arguments) -> Value {
      const std::vector<Expression>& signature = definition.expressions;
      const ScopePtr scope = inside(weak_home.lock());
      if (!scope->parent)
        fail("the macro '{}' is called outside the block that defines it", signature[0].name);
      std::vector<std::string_view> names;
      for (size_t i = 1; i < signature.size(); ++i) names.emplace_back(signature[i].name);
      const std::vector<const Value*> given = arguments.match(names);
      for (size_t i = 0; i < given.size(); ++i) {
        const Expression& parameter = signature[i + 1];
        scope->set(parameter.name, given[i] ? *given[i] : evaluate(parameter, *scope));
      }
      Output out;
      run(definition.body, scope, out);
      return std::move(out.text);
    });
  }

  Flow run(const Statement& statement, const ScopePtr& scope, Output& out) {
    const Step step(*this, statement.line);
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.type) {
      case Type::kPrint:
        write(evaluate(expressions[0], *scope), out);
        break;
      case Type::kSet:
        assign(expressions[0], evaluate(expressions[1], *scope), *scope);
        break;
      case Type::kMacro:
        scope->set(expressions[0].name, make_macro(statement, scope));
        break;
      case Type::kIf:
        return run(evaluate(expressions[0], *scope).is_true() ? statement.body : statement.otherwise, scope,
                   out);
      case Type::kFor:
        return loop(statement, scope, out);
      case Type::kCapture:
        return capture(statement, scope, out);
      case Type::kBreak:
        return Flow::kBreak;
      case Type::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNormal;
  }

  Flow loop(const Statement& statement, const ScopePtr& scope, Output& out) {
    const std::vector<Expression>& expressions = statement.expressions;
    const auto state =
        std::make_shared<Loop>(evaluate(expressions[1], *scope).iterate(), [&](const Value& item) {
          if (expressions.size() < 3) return true;
          Scope trial{scope};
          assign(expressions[0], item, trial);
          return evaluate(expressions[2], trial).is_true();
        });
    // Jinja runs the else block unless some pass reached the end of the body.
    bool completed = false;
    while (state->advance()) {
      const ScopePtr pass = inside(scope);
      assign(expressions[0], state->item(), *pass);
      pass->set("loop", Value(state));
      const Flow flow = run(statement.body, pass, out);
      if (flow == Flow::kBreak) break;
      completed |= flow == Flow::kNormal;
    }
    state->finish();
    return completed ? Flow::kNormal : run(statement.otherwise, inside(scope), out);
  }

  Flow capture(const Statement& statement, const ScopePtr& scope, Output& out) {
    const ScopePtr inner = inside(scope);
    Output captured;
    if (const Flow flow = run(statement.body, inner, captured); flow != Flow::kNormal) return flow;
    inner->set("", std::move(captured.text));  // a kCaptured expression reads the variable named ""
    const Value value = evaluate(statement.expressions[0], *inner);
    if (statement.expressions.size() > 1) {
      assign(statement.expressions[1], value, *scope);
    } else {
      write(value, out);
    }
    return Flow::kNormal;
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    const Step step(*this, target.line);
    if (target.type == Expression::Type::kVariable) {
      scope.set(target.name, value);
    } else if (target.type == Expression::Type::kAttribute) {
      evaluate(target.operands[0], scope).object().assign(target.name, value);
    } else {
      const List items = value.iterate();
      if (items.size() != target.operands.size()) {
        fail("cannot unpack {} items into {} names", items.size(), target.operands.size());
      }
      for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
    }
  }
};

}  // namespace

std::string render(const Block& program, const Dict& variables) {
  Budget budget;
  Globals globals;
  const ScopePtr scope = inside(nullptr);
  for (const auto& [name, value] : globals.functions()) scope->set(name.text(), value);
  for (const auto& [name, value] : variables) scope->set(name.text(), value);
  Renderer renderer;
  Output out;
  try {
    renderer.run(program, scope, out);
  } catch (const Error& error) {
    fail_at(renderer.line(), error.what());
  }
  return std::move(out.text);
}

}  // namespace forerun::jinja
