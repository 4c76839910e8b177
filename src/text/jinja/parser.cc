#include "text/jinja/parser.h"

#include "text/jinja/expression_parser.h"

namespace forerun::jinja {
namespace {

using Type = Statement::Type;

class Parser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Block whole() {
    Block all = block(false);
    if (peek().type != Lexeme::Type::kEnd)
      fail_at(peek().line, "'" + peek().text + "' belongs to no open tag");
    return all;
  }

 private:
  // Stops at the end of the template, or before the name of a tag that divides or closes a block.
  Block block(bool in_loop) {
    const Nesting nesting(*this);
    Block statements;
    while (peek().type != Lexeme::Type::kEnd) {
      Statement next{Type::kPrint, peek().line};
      if (peek().type == Lexeme::Type::kText) {
        next.expressions.push_back(literal(take().text));
      } else if (accept("{{")) {
        next.expressions.push_back(expressions());
        expect("}}");
      } else {
        expect("{%");
        if (sees("else") || sees("elif") || peek().text.starts_with("end")) break;
        tag(next, in_loop);
        expect("%}");
      }
      statements.push_back(std::move(next));
    }
    return statements;
  }

  // Reads the rest of an opening tag and what it encloses.
  Block body(bool in_loop) {
    accept(":");
    expect("%}");
    return block(in_loop);
  }

  void tag(Statement& out, bool in_loop) {
    const std::string word = name();
    if (word == "break" || word == "continue") {
      if (!in_loop) fail_at(out.line, "'" + word + "' is outside a loop");
      out.type = word == "break" ? Type::kBreak : Type::kContinue;
      return;
    }
    if (word == "if") {
      branches(out, in_loop);
    } else if (word == "for") {
      loop(out, in_loop);
    } else if (word == "macro") {
      macro(out);
    } else if (word == "set") {
      Expression target = targets();
      if (accept("=")) {
        out.type = Type::kSet;
        out.expressions.push_back(std::move(target));
        out.expressions.push_back(expressions());
        return;
      }
      capture(out, node(Expression::Type::kCaptured, ""), in_loop);
      out.expressions.push_back(std::move(target));
    } else if (word == "filter") {
      capture(out, filter(node(Expression::Type::kCaptured, "")), in_loop);
    } else if (word == "generation") {
      capture(out, node(Expression::Type::kCaptured, ""), false);
    } else {
      fail_at(out.line, "the tag '" + word + "' is not supported");
    }
    expect("end" + word);
  }

  void branches(Statement& out, bool in_loop) {
    out.type = Type::kIf;
    out.expressions.push_back(expressions(false));
    out.body = body(in_loop);
    if (accept("elif")) {
      const Nesting nesting(*this);
      out.otherwise.push_back({Type::kIf, peek().line});
      branches(out.otherwise.back(), in_loop);
    } else if (accept("else")) {
      out.otherwise = body(in_loop);
    }
  }

  void loop(Statement& out, bool in_loop) {
    out.type = Type::kFor;
    out.expressions.push_back(targets());
    expect("in");
    out.expressions.push_back(expressions(false));
    if (accept("if")) out.expressions.push_back(expression());
    if (sees("recursive")) fail_at(out.line, "recursive loops are not supported; use a macro");
    out.body = body(true);
    if (accept("else")) out.otherwise = body(in_loop);
  }

  void macro(Statement& out) {
    out.type = Type::kMacro;
    out.expressions.push_back(node(Expression::Type::kVariable, name()));
    expect("(");
    while (!accept(")")) {
      if (out.expressions.size() > 1) expect(",");
      const std::string parameter = name();
      Expression fallback = accept("=")
                                ? expression()
                                : literal(Value::undefined("the argument '" + parameter + "' is missing"));
      out.expressions.push_back(node(Expression::Type::kKeyword, parameter, std::move(fallback)));
    }
    out.body = body(false);
  }

  void capture(Statement& out, Expression filters, bool in_loop) {
    out.type = Type::kCapture;
    while (accept("|")) filters = filter(std::move(filters));
    out.expressions.push_back(std::move(filters));
    out.body = body(in_loop);
  }

  Expression targets() {
    const Nesting nesting(*this);
    Expression first = target();
    if (!sees(",")) return first;
    Expression tuple = node(Expression::Type::kTuple, "", std::move(first));
    while (accept(",") && !sees(")")) attach(tuple, target());
    return tuple;
  }

  Expression target() {
    if (accept("(")) {
      Expression inner = targets();
      expect(")");
      return inner;
    }
    Expression variable = node(Expression::Type::kVariable, name());
    if (accept(".")) return node(Expression::Type::kAttribute, name(), std::move(variable));
    return variable;
  }
};

}  // namespace

Block parse(std::string_view source) { return Parser(source).whole(); }

}  // namespace forerun::jinja
