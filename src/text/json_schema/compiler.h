#pragma once

#include "text/json_schema/notation.h"

namespace forerun::json_schema {

// What a schema describes. A non-strict tool's optional arguments may come in any order, so none is lost.
enum class Subject { kAnswer, kStrictArguments, kLooseArguments };

// Compiles a JSON schema to an expression for a subset of its valid texts: for example, properties come in
// the schema's order. What is not enforced is added to `gaps`. A tool's arguments are always an object, in
// the style of `form`. Both alphabets must use the same Expressions. Throws Error if the schema is malformed
// or unsatisfiable.
automaton::Expr compile(const Json& schema, const CallForm& form, Subject subject, automaton::Alphabet& utf8,
                        automaton::Alphabet& json, Gaps& gaps);

// The JSON types that compile() allows at the top level.
Types root_types(const Json& schema);

}  // namespace forerun::json_schema
