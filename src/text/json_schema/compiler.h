#pragma once

#include "text/json_schema/notation.h"

namespace forerun::json_schema {

// A tool that is not strict may get its optional properties in any order, so that none is lost.
enum class Subject { kAnswer, kStrictArguments, kLooseArguments };

// Texts that are valid under a schema, though not all of them: properties come in the schema's order, for
// one. What is not enforced is added to `gaps`. A tool's arguments are always an object. The alphabets share
// their expressions. Throws Error if the schema is malformed or no value satisfies it.
automaton::Expr compile(const Json& schema, Style style, Subject subject, automaton::Alphabet& utf8,
                        automaton::Alphabet& json, Gaps& gaps);

// The types that those texts can have.
Types root_types(const Json& schema);

}  // namespace forerun::json_schema
