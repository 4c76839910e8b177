#pragma once

#include <cstdint>

#include "base/views.h"
#include "forerun/token.h"

namespace forerun {

// A block holds the KV of this many consecutive indices of one sequence, a cell for each.
constexpr int kBlockTokens = 16;
constexpr int kMaxBiases = 1024;
constexpr int kMaxStopTokens = 256;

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
  bool is_masked = false;  // a grammar says at each node which tokens may follow
  int min_length = 0;      // no end token and no stop token stands before this position
  int stop_count = 0;
  int alternatives = 0;  // the likeliest tokens to report beside each one

  HOST_DEVICE bool has_penalties() const {
    return presence_penalty != 0 || frequency_penalty != 0 || repetition_penalty != 1;
  }
};

// Only the host says kClosed: the last token that the length allows has also ended the grammar.
enum class Finish { kNone, kStop, kLength, kClosed };

// The host writes this once, at admission. From then on it is the device's.
struct Sequence {
  int length = 0;  // known tokens, of the prompt and the output
  int cached = 0;  // those that have KV: all but the last, once the prompt is through
  int prompt_length = 0;
  int max_length = 0;
  Finish finish = Finish::kNone;
  Sampling sampling;
  int predicted = 0;  // the length of its prediction
  int indexed = -1;   // its first tokens that lookup's index has; -1 until the index is cleared
};

// The running requests, one fixed slot for each.
struct Sequences {
  DeviceSpan<Sequence> slots;
  DeviceTable<Token> tokens;
  DeviceTable<int> blocks;
  DeviceTable<TokenBias> biases;
  DeviceSpan<Token> eos_tokens;
  DeviceTable<Token> stop_tokens;     // the host stops at them
  DeviceTable<Token> predictions;     // text that the user expects, for lookup
  DeviceTable<std::uint32_t> ngrams;  // lookup's index; see ngram_index.h
};

HOST_DEVICE inline int cell_of(DeviceSpan<int> blocks, int index, int block_tokens = kBlockTokens) {
  return blocks[index / block_tokens] * block_tokens + index % block_tokens;
}

// `length` counts the token. A stop on the last allowed one is a stop.
HOST_DEVICE inline Finish finish_after(Token token, DeviceSpan<Token> ends, int length, int max_length) {
  for (int i = 0; i < ends.size; ++i) {
    if (token == ends[i]) return Finish::kStop;
  }
  return length >= max_length ? Finish::kLength : Finish::kNone;
}

}  // namespace forerun
