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
  TokenizedRequest request;
};

// Calls `add` for up to `most` lines of a JSON Lines file, or for the built-in prompts if `file` is empty. An
// OpenAI Batch line is reduced to its body. An Error from `add` is rethrown with the line number.
void read_prompt_lines(const std::string& file, std::optional<int> most,
                       const std::function<void(const Json&)>& add);

// The user's messages of a line in Spec-Bench's format. Empty for any other line.
std::vector<std::string> read_turns(const Json& line, std::size_t most = SIZE_MAX);

// Tokenizes the prompts of --prompts, or the built-in ones. A line is a request body, or has Spec-Bench's
// `turns`, of which the first is used. Stop strings are ignored.
std::vector<BenchPrompt> load_prompts(const BenchOptions& options, const ModelText& text, int vocabulary,
                                      int max_length);

std::vector<Token> random_prompt(int length, int vocabulary, std::uint64_t seed);

}  // namespace forerun
