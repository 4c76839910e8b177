#pragma once

#include <string>

#include "text/automaton/alphabet.h"
#include "text/json_schema/terms.h"

namespace forerun::json_schema {

// A number in full, without an exponent.
std::string decimal(const Json& number);

// The JSON numbers that a term allows. `alphabet` is UTF-8's.
automaton::Expr numbers(const Term& term, automaton::Alphabet& alphabet, Gaps& gaps);

}  // namespace forerun::json_schema
