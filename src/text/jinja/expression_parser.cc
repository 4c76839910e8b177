#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "base/fail.h"

namespace forerun::jinja {
namespace {

using Type = Expression::Type;

constexpr int kMaxNesting = 100;  // parsing this many parentheses takes under a megabyte of stack
constexpr int kMaxHeight = 200;   // of an expression's tree; a + b + c has a level for each operator

// Operators from the lowest precedence to the highest. All are left-associative, even **.
constexpr std::string_view kArithmetic[][4] = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};

[[noreturn]] void refuse_nesting(int line, int limit) {
  fail_at(line, fmt::format("the template nests deeper than {} levels", limit));
}

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : depth_(parser.depth_) {
  if (++depth_ > kMaxNesting) refuse_nesting(parser.peek().line, kMaxNesting);
}

const Lexeme& ExpressionParser::peek(size_t ahead) const {
  return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& ExpressionParser::take() { return at_ + 1 < lexemes_.size() ? lexemes_[at_++] : peek(); }

bool ExpressionParser::sees(std::string_view text, size_t ahead) const {
  const Lexeme& next = peek(ahead);
  return (next.type == Lexeme::Type::kSymbol || next.type == Lexeme::Type::kName) && next.text == text;
}

bool ExpressionParser::accept(std::string_view text) {
  if (!sees(text)) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) refuse(fmt::format("'{}'", text));
}

std::string ExpressionParser::name() {
  if (peek().type != Lexeme::Type::kName) refuse("a name");
  return take().text;
}

void ExpressionParser::refuse(std::string_view expected) const {
  const bool at_end = peek().type == Lexeme::Type::kEnd;
  fail_at(peek().line,
          fmt::format("expected {}, found {}", expected, at_end ? "the end" : "'" + peek().text + "'"));
}

Expression ExpressionParser::literal(Value value) const {
  Expression made = node(Type::kLiteral, "");
  made.literal = std::move(value);
  return made;
}

void ExpressionParser::attach(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxHeight) refuse_nesting(parent.line, kMaxHeight);
  parent.operands.push_back(std::move(operand));
}

bool ExpressionParser::continues(std::string_view closer, bool is_first) {
  if (!is_first && !sees(closer) && !accept(",")) refuse(fmt::format("',' or '{}'", closer));
  return !accept(closer);
}

Expression ExpressionParser::expressions(bool allows_if) {
  Expression first = allows_if ? expression() : logical(true);
  if (!sees(",")) return first;
  Expression tuple = node(Type::kTuple, "", std::move(first));
  while (accept(",") && !sees(")") && !sees("}}") && !sees("%}")) {
    attach(tuple, allows_if ? expression() : logical(true));
  }
  return tuple;
}

Expression ExpressionParser::expression() {
  const Nesting nesting(*this);
  Expression value = logical(true);
  while (accept("if")) {
    Expression condition = logical(true);
    Expression other = accept("else") ? expression() : literal(Value::undefined("the 'if' has no 'else'"));
    value = node(Type::kConditional, "", std::move(condition), std::move(value), std::move(other));
  }
  return value;
}

Expression ExpressionParser::logical(bool is_or) {
  const auto operand = [&] { return is_or ? logical(false) : negation(); };
  Expression left = operand();
  while (accept(is_or ? "or" : "and"))
    left = node(is_or ? Type::kOr : Type::kAnd, "", std::move(left), operand());
  return left;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(*this);
  return node(Type::kNot, "", negation());
}

Expression ExpressionParser::comparison() {
  Expression chain = node(Type::kComparison, "", arithmetic(0));
  while (sees("==") || sees("!=") || sees("<") || sees("<=") || sees(">") || sees(">=") || sees("in") ||
         (sees("not") && sees("in", 1))) {
    std::string op = accept("not") ? "not " : "";
    op += take().text;
    attach(chain, node(Type::kKeyword, op, arithmetic(0)));
  }
  return std::move(chain.operands.size() == 1 ? chain.operands[0] : chain);
}

Expression ExpressionParser::arithmetic(size_t level) {
  if (level == std::size(kArithmetic)) return unary(true);
  Expression left = arithmetic(level + 1);
  while (std::ranges::any_of(kArithmetic[level], [&](std::string_view op) { return sees(op); })) {
    const std::string op = take().text;
    left = node(Type::kArithmetic, op, std::move(left));
    attach(left, arithmetic(level + 1));
  }
  return left;
}

// A sign binds tighter than a filter: -x|abs is (-x)|abs.
Expression ExpressionParser::unary(bool with_filters) {
  Expression value{};
  if (sees("-") || sees("+")) {
    const Nesting nesting(*this);
    value = node(Type::kSign, take().text);
    attach(value, unary(false));
  } else {
    value = postfix(primary());
  }
  while (with_filters && (sees("|") || sees("is"))) {
    value = take().text == "|" ? filter(std::move(value)) : test(std::move(value));
  }
  return value;
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return literal(true);
  if (accept("false") || accept("False")) return literal(false);
  if (accept("none") || accept("None")) return literal({});
  if (peek().type == Lexeme::Type::kName) return node(Type::kVariable, name());
  if (peek().type == Lexeme::Type::kInteger || peek().type == Lexeme::Type::kFloat) return number();
  if (peek().type == Lexeme::Type::kString) {
    std::string text;
    while (peek().type == Lexeme::Type::kString) text += take().text;
    return literal(std::move(text));
  }
  if (accept("(")) {
    Expression inner = sees(")") ? node(Type::kTuple, "") : expressions();
    expect(")");
    return inner;
  }
  if (!sees("[") && !sees("{")) refuse("an expression");
  const bool is_dict = take().text == "{";
  Expression items = node(is_dict ? Type::kDict : Type::kList, "");
  while (continues(is_dict ? "}" : "]", items.operands.empty())) {
    attach(items, expression());
    if (!is_dict) continue;
    expect(":");
    attach(items, expression());
  }
  return items;
}

Expression ExpressionParser::number() {
  const Lexeme& digits = take();
  const auto read = [&](auto value) {
    if (std::from_chars(digits.text.data(), digits.text.data() + digits.text.size(), value).ec !=
        std::errc()) {
      fail_at(digits.line, digits.text + " does not fit in 64 bits");
    }
    return literal(value);
  };
  return digits.type == Lexeme::Type::kFloat ? read(0.0) : read(int64_t{0});
}

Expression ExpressionParser::postfix(Expression owner) {
  while (true) {
    if (accept(".")) {
      owner = peek().type == Lexeme::Type::kInteger ? node(Type::kItem, "", std::move(owner), number())
                                                    : node(Type::kAttribute, name(), std::move(owner));
    } else if (accept("[")) {
      owner = subscript(std::move(owner));
      expect("]");
    } else if (sees("(")) {
      owner = with_arguments(node(Type::kCall, "", std::move(owner)));
    } else {
      return owner;
    }
  }
}

Expression ExpressionParser::subscript(Expression owner) {
  Expression access = node(Type::kItem, "", std::move(owner), sees(":") ? literal({}) : expression());
  if (!sees(":")) return access;
  access.type = Type::kSlice;
  while (access.operands.size() < 4)
    attach(access, accept(":") && !sees(":") && !sees("]") ? expression() : literal({}));
  return access;
}

Expression ExpressionParser::filter(Expression input) {
  return with_arguments(node(Type::kFilter, name(), std::move(input)));
}

Expression ExpressionParser::test(Expression input) {
  const bool negated = accept("not");
  Expression call = node(Type::kTest, name(), std::move(input));
  // One argument needs no parentheses: n is divisibleby 3.
  const bool starts_value = peek().type != Lexeme::Type::kSymbol || sees("[") || sees("{");
  if (starts_value && !sees("else") && !sees("or") && !sees("and")) {
    attach(call, postfix(primary()));
  } else {
    call = with_arguments(std::move(call));
  }
  if (negated) return node(Type::kNot, "", std::move(call));
  return call;
}

Expression ExpressionParser::with_arguments(Expression call) {
  if (!accept("(")) return call;
  while (continues(")", call.operands.size() == 1)) {
    if (sees("=", 1)) {
      const std::string keyword = name();
      take();
      attach(call, node(Type::kKeyword, keyword, expression()));
    } else if (sees("*") || sees("**")) {
      const std::string stars = take().text;
      attach(call, node(Type::kSpread, stars, expression()));
    } else {
      attach(call, expression());
    }
  }
  return call;
}

}  // namespace forerun::jinja
