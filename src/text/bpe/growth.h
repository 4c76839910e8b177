#pragma once

#include <cstddef>

namespace forerun::bpe {

// The most bytes that a tokenizer's steps may expand a text to. Steps that each double it would otherwise
// exhaust memory. Real ones stay far below: NFKD expands at most 11 times, and a prefix is one character.
constexpr size_t max_grown_size(size_t bytes) { return 64 * bytes + 1024; }

}  // namespace forerun::bpe
