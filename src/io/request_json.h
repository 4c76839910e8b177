#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"

namespace forerun {

// A value takes up to 100 bytes in a tree, however short its text. A conversation of a million tokens has
// fewer values than this.
constexpr int kMostRequestValues = 1 << 19;

// In JSON text, the escape of half a surrogate pair becomes that of U+FFFD.
void replace_lone_surrogates(std::string& text);

// Parses a request's body in memory that is a small multiple of its size:
// - Lists of token ids under the top-level keys `prompt` and `tokens` are packed; see token_ids_of().
// - Other values are limited in number, and as kUntrustedJson says.
// Half of a surrogate pair, which JavaScript leaves when it cuts a text, becomes U+FFFD.
Json parse_request(std::string text, std::string_view source);

// The same for JSON within a request's string. It takes its values from `values_left`, and is_discarded() if
// it is not JSON or passes a limit.
Json try_parse_embedded(std::string text, int depth, int& values_left);

// Of a list of whole numbers, packed or not. Nothing for any other value.
std::optional<std::vector<std::int32_t>> token_ids_of(const Json& list);
std::vector<std::int32_t> unpacked_ids(const std::vector<std::uint8_t>& packed);
// Makes packed lists ordinary ones, for a body that is to be written out again.
void unpack_token_ids(Json& body);

}  // namespace forerun
