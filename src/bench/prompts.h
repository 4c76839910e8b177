#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bench/bench.h"
#include "io/files.h"
#include "load/model_text.h"
#include "schedule/plan.h"

namespace forerun {

struct BenchPrompt {
  std::string category;
  TokenizedRequest job;
};

// Gives `add` the first lines of the file, or the built-in ones if its name is empty. Of an OpenAI Batch
// line it gets the body. An Error that `add` throws gains the line's place.
void read_prompt_lines(const std::string& file, std::optional<int> most,
                       const std::function<void(const Json&)>& add);

// The user's side of a line in Spec-Bench's format. Empty for any other line.
std::vector<std::string> read_turns(const Json& line, std::size_t most = SIZE_MAX);

// From the options' prompt file, or the built-in ones. A line is a request body, or has Spec-Bench's `turns`,
// of which the first is used. Stop strings are ignored.
std::vector<BenchPrompt> load_prompts(const BenchOptions& options, const ModelText& text, int vocabulary,
                                      int max_length);

std::vector<Token> random_prompt(int length, int vocabulary, std::uint64_t seed);

}  // namespace forerun
