#pragma once

#include <ostream>
#include <vector>

#include "draft/draft_model.h"
#include "models/llama.h"
#include "runtime/engine_core.h"

namespace forerun {

constexpr int kTinyVocabulary = 101;

// Two layers with random weights, odd sizes, biases and QK norms. The second has a sliding window.
LlamaConfig tiny_config();
Model make_tiny_model(Backend& backend, const ModelOptions& options = {});

// A neural drafter of each kind, with random weights.
std::vector<std::unique_ptr<DraftModel>> neural_drafters(const Model& target);

struct Answer {
  std::vector<Token> tokens;
  std::vector<float> logprobs;
  Finish finish = Finish::kNone;

  void add(const Progress& progress);
  bool operator==(const Answer&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const Answer& answer);
};

struct Answers {
  std::vector<Answer> each;
  int accepted = 0;
  int longest_run = 0;
  int preemptions = 0;
  int graphs = 0;
  int cached = 0;           // prompt tokens that hit the prefix cache
  int most_recomputed = 0;  // tokens that had KV before a preemption, and were prefilled again after it
};

// Limits with enough KV blocks for every slot, so that nothing is preempted.
Limits roomy_limits(int max_batch, int max_length, int prefill_chunk, int nodes);

// Runs the requests to completion, and checks that every KV block is freed.
Answers generate(const Model& model, const Limits& limits, const std::vector<TokenizedRequest>& requests,
                 Drafter* drafter, const std::vector<Token>& eos_tokens = {});

}  // namespace forerun
