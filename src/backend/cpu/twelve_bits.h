#pragma once

#include <vector>

#include "backend/cpu/kernels.h"
#include "base/bf16.h"

// Writes and reads one output's weights in the lossless 12-bit layout that kernels.h describes.
namespace forerun::cpu {

constexpr int twelve_bit_words(int inputs) { return 1 + inputs / (2 * kRunPairs) * kRunWords; }

// `words` are `lanes` apart, and `col` is the output's place in its panel. Appends the weights that do not
// fit.
void write_twelve_bits(const Bf16* values, int inputs, Pair* words, int lanes, int col,
                       std::vector<Exception>& exceptions);

// Leaves the exceptions to the caller.
void read_twelve_bits(const Pair* words, int lanes, int inputs, float* values);

}  // namespace forerun::cpu
