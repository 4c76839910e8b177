#pragma once

#include <array>
#include <cstdint>

#include "ops/operands.h"

// Quantises weights at load, alike for every back end.
namespace forerun {

// Weight i is low + step * codes[i].
struct WeightGroup {
  std::array<std::uint8_t, kGroupInputs> codes;
  Bf16 step;
  Bf16 low;

  float value(int i) const { return to_float(low) + to_float(step) * static_cast<float>(codes[i]); }
};

// Quantises group `index` of one output's weights. The last group is padded with zeros.
WeightGroup quantize(const Bf16* weights, int inputs, int index, Precision precision);

// Caps an importance, so that one input cannot swamp its group in an fp32 fit.
constexpr double kMaxImportance = 1e5;

// The source's weights in int4, with the least squared error when it is weighted by `importance`,
// [group][input]. The inputs must be a multiple of kGroupInputs.
CodedMatrix fitted_int4(const WeightSource& source, std::vector<float> importance);

// Returns group `index` of a row that the checkpoint has already quantised in such groups.
WeightGroup group_of(CodeRows row, int index);

// The source as kCodes, if its format is an integer one and its inputs are a multiple of kLeastSpan. The
// values stay, except that W8A8's scales are rounded to bf16.
WeightSource as_codes(WeightSource source);

// Rounds to FP8, with a scale for each kFp8Inputs of an output's weights.
ByteReader as_fp8(RowReader read, int inputs);

}  // namespace forerun
