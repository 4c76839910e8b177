#pragma once

#include "text/automaton/regex.h"
#include "text/json_schema/terms.h"

namespace forerun::json_schema {

// The contents of the strings that a term's lengths, patterns and formats allow, without quotes. `mode` is
// for the patterns.
automaton::Expr strings(const Term& term, automaton::Alphabet& alphabet, automaton::RegexMode mode,
                        Gaps& gaps);

}  // namespace forerun::json_schema
