#pragma once

#include <set>
#include <string>

#include "io/files.h"

namespace forerun::json_schema {

// A set of JSON types.
using Types = unsigned;

inline constexpr Types kNull = 1;
inline constexpr Types kBoolean = 2;
inline constexpr Types kInteger = 4;
inline constexpr Types kFraction = 8;
inline constexpr Types kNumber = kInteger | kFraction;
inline constexpr Types kString = 16;
inline constexpr Types kArray = 32;
inline constexpr Types kObject = 64;
inline constexpr Types kAnyType = 127;

// The parts of a schema that are not enforced, each in a few words.
using Gaps = std::set<std::string>;

Types type_of(const Json& value);
// The types that the schema's `type` and `nullable` allow. An unknown type is an error.
Types declared_types(const Json& schema);
// The types that the schema's other keywords apply to: minLength implies a string, for example.
Types implied_types(const Json& schema);

// Null unless the schema has the keyword with a value of the right kind.
const Json* keyword(const Json& schema, const char* name);
// Adds each of the schema's keywords that is neither enforced nor an annotation.
void find_gaps(const Json& schema, Gaps& gaps);

}  // namespace forerun::json_schema
