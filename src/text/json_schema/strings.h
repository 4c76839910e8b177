#pragma once

#include "text/json_schema/terms.h"

namespace forerun::json_schema {

// The contents of the strings that a term's lengths, patterns and formats allow, without quotes.
automaton::Expr strings(const Term& term, automaton::Alphabet& alphabet, Gaps& gaps);

}  // namespace forerun::json_schema
