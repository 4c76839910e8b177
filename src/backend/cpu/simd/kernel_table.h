#pragma once

#include "backend/cpu/simd/attention.h"
#include "backend/cpu/simd/ceilings.h"
#include "backend/cpu/simd/delta_rule.h"
#include "backend/cpu/simd/encoder.h"
#include "backend/cpu/simd/matmul.h"
#include "backend/cpu/simd/mla_attention.h"
#include "backend/cpu/simd/reductions.h"
#include "backend/cpu/simd/rope.h"

namespace forerun::cpu {

template <class Isa>
constexpr Kernels kernels_for(const char* name, int cheap_rows) {
  return {.name = name,
          .bf16_activations = Simd<Isa>::kHasDot,
          .bf16_queries = Simd<Isa>::kAttendsInBf16,
          .has_twelve_bits = Simd<Isa>::kHasTwelveBits,
          .has_fma = !requires { Isa::kLacksFma; },
          .bounds_pairs = !Simd<Isa>::kHasByteDot,
          .lanes = Isa::kLanes,
          .panel_cols = Matmul<Isa>::kCols,
          .pair_unit = Simd<Isa>::kHasTiles ? kTileWords : kPairUnit,
          .tile_heads = Isa::kTileHeads,
          .cheap_rows = cheap_rows,
          .matmul = Matmul<Isa>::run,
          .shrink = Lora<Isa>::shrink,
          .round_to_bytes = ByteRows<Isa>::round,
          .rope = Rope<Isa>::run,
          .attend =
              [](const AttentionTask& task) {
                task.is_int8 ? Attention<Isa, true>::run(task) : Attention<Isa, false>::run(task);
              },
          .mla_attention = MlaKernel<Isa>::run,
          .convolve = DeltaRule<Isa>::convolve,
          .delta_chunk = DeltaRule<Isa>::run_chunk,
          .rms_norm = Reductions<Isa>::rms_norm,
          .layer_norm = EncoderRows<Isa>::layer_norm,
          .gelu = EncoderRows<Isa>::gelu,
          .tanh_gelu = EncoderRows<Isa>::tanh_gelu,
          .summarize = Reductions<Isa>::summarize,
          .read = Ceiling<Isa>::read,
          .multiply = [](int steps) { return Ceiling<Isa>::multiply(steps); }};
}

}  // namespace forerun::cpu
