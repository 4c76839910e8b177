#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace forerun::jinja {

struct Lexeme {
  // The delimiters {{, }}, {% and %} are symbols.
  enum class Type { kText, kSymbol, kName, kString, kInteger, kFloat, kEnd };

  Type type;
  std::string text;  // for a string literal, with its escapes resolved
  int line;
};

// Drops comments and the white space that trim_blocks, lstrip_blocks and minus signs remove. Ends in kEnd.
std::vector<Lexeme> lex(std::string_view source);

[[noreturn]] void fail_at(int line, std::string_view message);

}  // namespace forerun::jinja
