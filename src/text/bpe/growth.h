#pragma once

#include <cstddef>

namespace forerun::bpe {

// The most bytes that steps may make of a text. Steps that each double it would otherwise exhaust any memory.
// Real ones stay far below: NFKD makes at most 11 bytes of one, and a prefix is a character.
constexpr size_t max_grown_size(size_t bytes) { return 64 * bytes + 1024; }

}  // namespace forerun::bpe
