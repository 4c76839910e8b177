#pragma once

#include "text/jinja/value.h"

namespace forerun::jinja {

// A node of a template's syntax tree. The comment on each type lists its `operands`.
struct Expression {
  enum class Type {
    kLiteral,
    kVariable,
    kList,         // the items
    kTuple,        // the items
    kDict,         // key, value, key, value, ...
    kAttribute,    // owner
    kItem,         // owner, key
    kSlice,        // owner, start, stop, step
    kCall,         // callee, then the arguments
    kFilter,       // input, then the arguments
    kTest,         // input, then the arguments
    kKeyword,      // the value of a named argument, or a parameter's default
    kSpread,       // a list or dict of arguments, after the operator * or **
    kNot,          // operand
    kSign,         // operand
    kAnd,          // left, right
    kOr,           // left, right
    kArithmetic,   // left, right
    kComparison,   // the leftmost, then a kKeyword named after each operator: a < b <= c
    kConditional,  // condition, value if true, value if false
    kCaptured,     // stands for the text of the block that a filter is applied to
  };

  Type type;
  int line = 0;
  std::string name;  // of the variable, attribute, filter, test, argument or operator
  std::vector<Expression> operands;
  Value literal;
  int height = 0;
};

struct Statement;
using Block = std::vector<Statement>;

// The comment on each type lists its `expressions`.
struct Statement {
  enum class Type {
    kPrint,    // value
    kIf,       // condition; an elif is a statement in `otherwise`
    kFor,      // target, items and perhaps a condition
    kSet,      // target, value
    kCapture,  // filters over kCaptured and perhaps a target; without one, the result is printed
    kMacro,    // a kVariable for its name, then a kKeyword for each parameter
    kBreak,
    kContinue,
  };

  Type type;
  int line = 0;
  std::vector<Expression> expressions;
  Block body;
  Block otherwise;
};

}  // namespace forerun::jinja
