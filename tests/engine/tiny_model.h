#pragma once

#include <ostream>
#include <vector>

#include "draft/draft_model.h"
#include "models/llama.h"
#include "runtime/engine_core.h"

namespace forerun {

constexpr int kTinyVocabulary = 101;

// Two layers with random weights, odd sizes, biases and head norms. The second has a window.
LlamaConfig tiny_config();
Model make_tiny_model(Backend& backend, const ModelOptions& options = {});

// One of each kind, with random weights.
std::vector<std::unique_ptr<DraftModel>> neural_drafters(const Model& target);

struct Answer {
  std::vector<Token> tokens;
  std::vector<float> logprobs;
  Finish finish = Finish::kNone;

  bool operator==(const Answer&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const Answer& answer);
};

struct Answers {
  std::vector<Answer> each;
  int accepted = 0;
  int longest_run = 0;
  int preemptions = 0;
  int graphs = 0;
  int cached = 0;  // tokens that the prefix cache had
};

// With enough blocks for every slot.
Limits roomy_limits(int max_batch, int max_length, int prefill_chunk, int nodes);

// Runs the jobs to their ends, and checks that every block comes back.
Answers generate(const Model& model, const Limits& limits, const std::vector<TokenizedRequest>& jobs,
                 Drafter* drafter, const std::vector<Token>& eos_tokens = {});

}  // namespace forerun
