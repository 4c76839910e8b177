#pragma once

#include <string>
#include <vector>

#include "bench/bench.h"
#include "engine/model_text.h"
#include "schedule/plan.h"

namespace forerun {

struct BenchPrompt {
  std::string category;
  Job job;
};

// From the options' prompt file, or the built-in ones. A line is a request body, or has Spec-Bench's `turns`,
// of which the first is used. Stop strings are ignored.
std::vector<BenchPrompt> load_prompts(const BenchOptions& options, const ModelText& text, int vocabulary,
                                      int max_length);

std::vector<Token> random_prompt(int length, int vocabulary, std::uint64_t seed);

}  // namespace forerun
