#pragma once

#include <cstdint>

#include "base/views.h"
#include "forerun/token.h"

namespace forerun {

// A block holds the KV of this many consecutive indices of one sequence, a cell for each.
constexpr int kBlockTokens = 16;
constexpr int kMaxBiases = 1024;

struct TokenBias {
  Token token;
  float bias;
};

struct Sampling {
  std::uint64_t seed = 0;
  float temperature = 0;  // 0 is greedy
  int top_k = 0;          // 0 is off
  float top_p = 1;
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  int bias_count = 0;
  bool ignore_eos = false;

  HOST_DEVICE bool has_penalties() const {
    return presence_penalty != 0 || frequency_penalty != 0 || repetition_penalty != 1;
  }
};

enum class Finish { kNone, kStop, kLength };

// The host writes this once, at admission. From then on it is the device's.
struct Sequence {
  int length = 0;  // known tokens, of the prompt and the output
  int cached = 0;  // those that have KV: all but the last, once the prompt is through
  int prompt_length = 0;
  int max_length = 0;
  Finish finish = Finish::kNone;
  Sampling sampling;
};

// The running requests, one fixed slot for each.
struct Sequences {
  DeviceSpan<Sequence> slots;
  DeviceTable<Token> tokens;
  DeviceTable<int> blocks;
  DeviceTable<TokenBias> biases;
  DeviceSpan<Token> eos_tokens;
};

HOST_DEVICE inline int cell_of(DeviceSpan<int> blocks, int index) {
  return blocks[index / kBlockTokens] * kBlockTokens + index % kBlockTokens;
}

}  // namespace forerun
