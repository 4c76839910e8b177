#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "io/files.h"

// Qwen's XML tool calls write every value as plain text, so its JSON type must come from the tool's schema.
namespace forerun::parameter {

using Types = unsigned;  // a set of these:
inline constexpr Types kNull = 1;
inline constexpr Types kBoolean = 2;
inline constexpr Types kInteger = 4;
inline constexpr Types kFraction = 8;
inline constexpr Types kArray = 16;
inline constexpr Types kObject = 32;
inline constexpr Types kWord = 64;   // a string with an enum, const or pattern; blanks around it are trimmed
inline constexpr Types kText = 128;  // any other string
inline constexpr Types kAny = 255;

// A call's earlier values, by key. They tell which option of a tagged union the call takes.
using EarlierValues = std::map<std::string, std::string, std::less<>>;

// The types that `schema` allows for parameter `key`, through $ref and combinators. Nullopt if undeclared.
std::optional<Types> types_of(const Json& schema, const std::string& key, const EarlierValues& earlier);

// Whether a value that begins with `start` is a plain string whatever follows, so that it can be streamed.
bool is_surely_text(std::string_view start, Types types);

// Converts a value's text to JSON of one of `types`. Text that fits none becomes a string.
std::string to_json(const std::string& text, Types types);

}  // namespace forerun::parameter
