#pragma once

#include <cmath>

#include "backend/cpu/code_block.h"

// The floating-point steps of the CPU's kCodes matmul, for one output at a time. A GPU that takes them in
// this order gets the CPU's bits, since the products of the bytes are integers. They must stay equal to
// simd/byte_rows.h, simd/coded_matmul.h and the epilogue in simd/matmul.h.
namespace forerun::cpu {

constexpr int kHalfInputs = kGroupSize / 2;  // this many inputs of a row share a scale

// Adding it to a float below 2^22 leaves the nearest integer in the low bits.
constexpr float kIntegerRounder = 0x1.8p23F;

// Half a group of one row's inputs, quantised to int8.
struct RoundedHalf {
  Pair fours[kHalfInputs / 4];
  float scale;
  int sums[2];  // of the first 16 bytes, and of the others

  // `bounds_pairs` is Kernels::bounds_pairs.
  HOST_DEVICE RoundedHalf(const float (&values)[kHalfInputs], bool bounds_pairs) : fours{}, sums{} {
    float top = 0;
    FORERUN_UNROLL
    for (int i = 0; i < kHalfInputs; i += 2) {
      top = fmaxf(top, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
      if (bounds_pairs) top = fmaxf(top, fabsf(values[i] + values[i + 1]));
    }
    scale = top / 127;
    const float inverse = scale > 1e-30F ? 1 / scale : 0;
    FORERUN_UNROLL
    for (int i = 0; i < kHalfInputs; ++i) {
      const auto byte =
          static_cast<int>(bits_of(values[i] * inverse + kIntegerRounder) - bits_of(kIntegerRounder));
      fours[i / 4] |= (byte & 255U) << i % 4 * 8;
      sums[i / 16] += byte;
    }
  }
};

// One span's part in a sum.
struct SpanProduct {
  float products;  // of the input bytes with the codes minus their zero point
  SpanScale weights;
  float inputs;  // the sum of the bytes, times their scale; only for a format with lows
};

// Adds the one or two spans of half a group. `scale` is that of the inputs.
template <int Spans>
HOST_DEVICE float add_half(float sum, const SpanProduct (&spans)[Spans], float scale, bool has_lows) {
  float scaled = spans[0].products * spans[0].weights.step;
  if constexpr (Spans == 2) scaled = fmaf(spans[1].products, spans[1].weights.step, scaled);
  FORERUN_UNROLL
  for (const SpanProduct& span : spans) {
    if (has_lows) sum = fmaf(span.weights.low, span.inputs, sum);
  }
  return fmaf(scaled, scale, sum);
}

HOST_DEVICE inline float simd_exp(float x) {
  const float capped = x > 88.0F ? 88.0F : x;
  const float shifted = fmaf(capped, 1.44269504F, kIntegerRounder);
  const float twos = shifted - kIntegerRounder;
  const float rest = fmaf(twos, 2.12194440e-4F, fmaf(twos, -0.693359375F, capped));
  float series = fmaf(fmaf(1.0F / 720, rest, 1.0F / 120), rest, 1.0F / 24);
  series = fmaf(fmaf(fmaf(fmaf(series, rest, 1.0F / 6), rest, 0.5F), rest, 1.0F), rest, 1.0F);
  return x < -87.0F ? 0 : series * float_from_bits((bits_of(shifted) + 127U) << 23);
}

HOST_DEVICE inline float gated_as_cpu(const Gate& form, float gate, float value) {
  gate = gate > form.limit ? form.limit : gate;
  value = greater(value > form.limit ? form.limit : value, -form.limit);
  return gate / (1.0F + simd_exp(-gate * (form.linear + form.cubic * gate * gate))) * (value + form.offset);
}

// Some CPUs flush subnormals to zero when they round to bf16, so this always does.
HOST_DEVICE inline Bf16 to_normal_bf16(float value) {
  return to_bf16(fabsf(value) < 0x1p-126F ? float_from_bits(bits_of(value) & 0x80000000U) : value);
}

}  // namespace forerun::cpu
