#pragma once

#include <string_view>

#include "forerun/error.h"
#include "text/automaton/alphabet.h"

namespace forerun::automaton {

// Thrown for a regular expression that is malformed or unsupported, such as a lookbehind or a backreference.
class RegexError : public Error {
 public:
  using Error::Error;
};

enum class RegexMode {
  kWhole,   // matches the whole text, and a dot matches line breaks too
  kSearch,  // matches a part of the text, as in JSON Schema
};

// Compiles a pattern in ECMAScript syntax. With kSearch, any bytes may follow a match, so the caller must
// intersect the result with the characters that it allows.
Expr compile_regex(std::string_view pattern, Alphabet& alphabet, RegexMode mode = RegexMode::kWhole);

}  // namespace forerun::automaton
