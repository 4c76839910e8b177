#pragma once

#include <string>

#include "text/automaton/alphabet.h"
#include "text/json_schema/terms.h"

namespace forerun::json_schema {

// Formats a number in fixed notation, without an exponent.
std::string decimal(const Json& number);

// Matches the JSON numbers that a term allows. `alphabet` must have the kUtf8 encoding.
automaton::Expr numbers(const Term& term, automaton::Alphabet& alphabet, Gaps& gaps);

}  // namespace forerun::json_schema
