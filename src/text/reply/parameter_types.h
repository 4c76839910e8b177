#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "io/files.h"

// Qwen XML writes every value as plain text, so the tool's schema must say what the text means.
namespace forerun::parameter {

using Types = unsigned;  // a set of these:
inline constexpr Types kNull = 1;
inline constexpr Types kBoolean = 2;
inline constexpr Types kInteger = 4;
inline constexpr Types kFraction = 8;
inline constexpr Types kArray = 16;
inline constexpr Types kObject = 32;
inline constexpr Types kWord = 64;   // a string of a set form, around which blanks mean nothing
inline constexpr Types kText = 128;  // any other string
inline constexpr Types kAny = 255;

// A call's earlier values, by key. They tell which option of a tagged union the call takes.
using Given = std::map<std::string, std::string, std::less<>>;

// Follows $ref, anyOf, oneOf and allOf, both to the parameter and within it. Empty if it is not declared.
std::optional<Types> types_of(const Json& schema, const std::string& key, const Given& given);

// Whether a value that starts so is a string as it stands, whatever follows.
bool is_surely_text(std::string_view start, Types types);

// What is not of a wanted type stays a string.
std::string to_json(const std::string& text, Types types);

}  // namespace forerun::parameter
