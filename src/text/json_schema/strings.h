#pragma once

#include "text/json_schema/terms.h"

namespace forerun::json_schema {

// Matches the strings, without their quotes, that a term's lengths, patterns and formats allow.
automaton::Expr strings(const Term& term, automaton::Alphabet& alphabet, Gaps& gaps);

}  // namespace forerun::json_schema
