#pragma once

#include <cmath>
#include <cstdint>

#include "base/host_device.h"

namespace forerun {

// Counter-based RNG (SplitMix64): returns word `counter` of the stream `key`. A word can key a new stream.
HOST_DEVICE inline std::uint64_t random_bits(std::uint64_t key, std::uint64_t counter) {
  std::uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

HOST_DEVICE inline std::uint32_t random_word(std::uint64_t key, std::uint64_t counter) {
  return static_cast<std::uint32_t>(random_bits(key, counter) >> 32);
}

// Uniform in [0, 1).
HOST_DEVICE inline float random_fraction(std::uint64_t key, std::uint64_t counter) {
  return static_cast<float>(random_word(key, counter) >> 8) * 0x1p-24F;
}

// The key of the sampling noise at `position`. The counter within that stream is the token id.
HOST_DEVICE inline std::uint64_t noise_key(std::uint64_t seed, int position) {
  return random_bits(random_bits(seed, 0), position);
}

// Standard Gumbel noise, between -2.9 and 22.9. Small words map to the upper tail: floats are densest near 0.
HOST_DEVICE inline float gumbel(std::uint32_t word) {
  const float uniform = lesser((static_cast<float>(word) + 0.5F) * 0x1p-32F, 1.0F - 0x1p-24F);
  return -logf(-log1pf(-uniform));
}

// A cheap upper bound on gumbel(word), from the word's leading zeros.
HOST_DEVICE inline float gumbel_bound(std::uint32_t word) {
#ifdef __CUDA_ARCH__
  const int zeros = __clz(static_cast<int>(word));
#else
  const int zeros = word == 0 ? 32 : __builtin_clz(word);
#endif
  return static_cast<float>(zeros + 1) * 0.6932F;
}

}  // namespace forerun
