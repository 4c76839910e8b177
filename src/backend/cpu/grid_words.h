#pragma once

#include "backend/cpu/kernels.h"
#include "ops/codes.h"

// Packs one output's grid indices in the layout that GridWords describes. The words lie `lanes`
// apart.
namespace forerun::cpu {

CodeWords grid_words_for(const CodeFormat& format);

void write_grid_words(const CodeWords& layout, CodeRows row, int inputs, Pair* words, int lanes);

}  // namespace forerun::cpu
