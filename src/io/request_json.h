#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"

namespace forerun {

// Limits the JSON values in a request, since each takes up to 100 bytes once parsed, however short its text.
// A conversation of a million tokens has fewer.
constexpr int kMaxRequestValues = 1 << 19;

// Replaces each escaped lone surrogate in JSON text with the escape of U+FFFD.
void replace_lone_surrogates(std::string& text);

// Parses a request's body in memory that is a small multiple of its size:
// - Lists of token ids under the top-level `prompt` and `tokens` become binary values; see token_ids_of().
// - Other values are limited by kMaxRequestValues and kUntrustedJson.
// A lone surrogate, which JavaScript leaves when it cuts a string, becomes U+FFFD.
Json parse_request(std::string text, std::string_view source);

// Parses JSON that is embedded in a request's string, and subtracts its values from `values_left`. The result
// is_discarded() if the text is not JSON or exceeds a limit.
Json try_parse_embedded(std::string text, int depth, int& values_left);

// The ids in a list of whole numbers, packed or not. Nullopt for any other value.
std::optional<std::vector<std::int32_t>> token_ids_of(const Json& list);
std::vector<std::int32_t> unpacked_ids(const std::vector<std::uint8_t>& packed);
// Turns packed lists back into ordinary arrays, so that the body can be serialized.
void unpack_token_ids(Json& body);

}  // namespace forerun
