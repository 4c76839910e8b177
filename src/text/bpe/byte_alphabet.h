#pragma once

#include <optional>
#include <string>
#include <string_view>

// A byte-level vocabulary spells each of the 256 bytes with one visible character: a space is "Ġ".
namespace forerun::bpe {

std::string spell_bytes(std::string_view bytes);

// The inverse of spell_bytes(). Nullopt if a character is outside that alphabet, as in many added tokens.
std::optional<std::string> read_spelled_bytes(std::string_view spelling);

}  // namespace forerun::bpe
