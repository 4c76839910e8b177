#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "forerun/engine.h"

namespace forerun::cli {

// The sampling flags that were given. over() lays them over default parameters.
struct SamplingFlags {
  std::optional<int> max_tokens;
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<std::uint64_t> seed;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;

  SamplingParams over(SamplingParams params) const {
    if (max_tokens) params.max_tokens = max_tokens;
    if (seed) params.seed = seed;
    params.temperature = temperature.value_or(params.temperature);
    params.top_k = top_k.value_or(params.top_k);
    params.top_p = top_p.value_or(params.top_p);
    params.min_p = min_p.value_or(params.min_p);
    params.repetition_penalty = repetition_penalty.value_or(params.repetition_penalty);
    params.presence_penalty = presence_penalty.value_or(params.presence_penalty);
    params.frequency_penalty = frequency_penalty.value_or(params.frequency_penalty);
    return params;
  }

  bool ask_for_sampling() const { return temperature || top_k || top_p || min_p || seed; }
};

struct RunOptions {
  EngineOptions engine;
  SamplingFlags sampling;
  std::optional<std::string> prompt;
  std::optional<std::string> input;
  std::vector<std::string> images;  // paths
  bool raw = false;
  bool show_drafts = false;
};

// Streams the answer to the prompt and any piped text. With neither, chats on a terminal.
void run_prompt(RunOptions options);

// Answers each request of the input with a line of JSON, in order. Throws at the end if none was answered.
void run_batch(const RunOptions& options);

}  // namespace forerun::cli
