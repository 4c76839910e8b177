#pragma once

#include <cmath>
#include <string>

#include "io/gguf/architectures.h"

// Mamba-2 in GGUF. Gated DeltaNet has some of the same tensors.
namespace forerun::gguf {

// ssm_a holds -exp(A_log).
inline float decay_log(float rate) { return std::log(-rate); }

inline Layout mamba2_layout(const Json&, const std::string& name) {
  return {.original = name.ends_with(".ssm_a") ? decay_log : nullptr};
}

// `prefix` is that of the mixer within a layer.
inline Modules mamba2_modules(const std::string& prefix) {
  return {
      {prefix + "in_proj", "ssm_in"},  {prefix + "conv1d", "ssm_conv1d"}, {prefix + "dt_bias", "ssm_dt.bias"},
      {prefix + "A_log", "ssm_a"},     {prefix + "D", "ssm_d"},           {prefix + "norm", "ssm_norm"},
      {prefix + "out_proj", "ssm_out"}};
}

}  // namespace forerun::gguf
