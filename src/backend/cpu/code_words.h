#pragma once

#include "backend/cpu/kernels.h"
#include "ops/codes.h"

// Packs and unpacks one output's codes in the layout that CodeWords describes. The words lie `lanes` apart.
namespace forerun::cpu {

CodeWords words_for(const CodeFormat& format);

void write_code_words(const CodeWords& layout, CodeRows row, int inputs, Pair* words, int lanes);
void read_code_words(const CodeWords& layout, const Pair* words, int lanes, int inputs, float* values);

}  // namespace forerun::cpu
