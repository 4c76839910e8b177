#pragma once

#include <cstdint>

#include "base/views.h"
#include "forerun/token.h"
#include "state/image_grids.h"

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
  bool is_masked = false;  // structured output: a grammar gives a token mask for each node
  int min_length = 0;      // EOS and stop tokens are forbidden before this position
  int stop_count = 0;
  int alternatives = 0;  // the number of top log-probabilities to report at each token

  HOST_DEVICE bool has_penalties() const {
    return presence_penalty != 0 || frequency_penalty != 0 || repetition_penalty != 1;
  }
};

// Only the host sets kClosed: the last token that max_length allows also completed the grammar.
enum class Finish { kNone, kStop, kLength, kClosed };

// A running request's state. The host writes it once, at admission, and only the device updates it.
struct Sequence {
  int length = 0;  // tokens of the prompt and the output so far
  int cached = 0;  // tokens in the KV cache: all but the last, once prefill is done
  int prompt_length = 0;
  int max_length = 0;
  Finish finish = Finish::kNone;
  Sampling sampling;
  int predicted = 0;  // the length of its entry in Sequences::predictions
  int indexed = -1;   // leading tokens that are in lookup's n-gram index; -1 until the index is cleared
};

// The running requests, one fixed slot for each.
struct Sequences {
  DeviceSpan<Sequence> slots;
  DeviceTable<Token> tokens;
  DeviceTable<int> blocks;
  DeviceTable<TokenBias> biases;
  DeviceSpan<Token> eos_tokens;
  DeviceTable<Token> stop_tokens;     // the host checks these; the device only bans them before min_length
  DeviceTable<Token> predictions;     // predicted outputs, which lookup drafts from
  DeviceTable<std::uint32_t> ngrams;  // lookup's index; see ngram_index.h
  ImageGrids images;
  Token placeholder = -1;  // stands for a row of an image, so lookup never drafts it
};

HOST_DEVICE inline int cell_of(DeviceSpan<int> blocks, int index, int block_tokens = kBlockTokens) {
  return blocks[index / block_tokens] * block_tokens + index % block_tokens;
}

// Whether `token` ends a sequence whose `length` includes it. kStop wins over kLength.
HOST_DEVICE inline Finish finish_after(Token token, DeviceSpan<Token> ends, int length, int max_length) {
  for (int i = 0; i < ends.size; ++i) {
    if (token == ends[i]) return Finish::kStop;
  }
  return length >= max_length ? Finish::kLength : Finish::kNone;
}

}  // namespace forerun
