#pragma once

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace forerun::jinja {

// A recursive-descent parser of Jinja expressions, and the cursor over the lexemes.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::string_view source) : lexemes_(lex(source)) {}

  const Lexeme& peek(size_t ahead = 0) const;
  const Lexeme& take();
  // sees(), accept() and expect() match a symbol or a name.
  bool sees(std::string_view text, size_t ahead = 0) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  std::string name();
  [[noreturn]] void refuse(std::string_view expected) const;

  Expression expression();
  // Parses one expression, or a tuple without parentheses. Without `allows_if`, it stops before an `if`.
  Expression expressions(bool allows_if = true);
  // Parses the filter after a `|`.
  Expression filter(Expression input);

  template <class... Operands>
  Expression node(Expression::Type type, std::string name, Operands... operands) const {
    Expression made{type, lexemes_[at_ > 0 ? at_ - 1 : 0].line, std::move(name)};
    (attach(made, std::move(operands)), ...);
    return made;
  }
  Expression literal(Value value) const;
  static void attach(Expression& parent, Expression operand);

  // A guard that limits the parser's recursion depth, so that nesting cannot exhaust the stack.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

 private:
  Expression logical(bool is_or);
  Expression negation();
  Expression comparison();
  Expression arithmetic(size_t level);
  Expression unary(bool with_filters);
  Expression primary();
  Expression number();
  Expression postfix(Expression owner);
  Expression subscript(Expression owner);
  Expression test(Expression input);
  Expression with_arguments(Expression call);
  // In a comma-separated list: returns whether another item follows. If none does, consumes `closer`.
  bool continues(std::string_view closer, bool is_first);

  std::vector<Lexeme> lexemes_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace forerun::jinja
