#pragma once

#include "ops/codes.h"
#include "backend/cpu/kernels.h"

// One output's stored codes, in the words that CodeWords describes. These lie `lanes` apart.
namespace forerun::cpu {

CodeWords words_for(const CodeFormat& format);

void write_code_words(const CodeWords& layout, CodeRows row, int inputs, Pair* words, int lanes);
void read_code_words(const CodeWords& layout, const Pair* words, int lanes, int inputs, float* values);

}  // namespace forerun::cpu
