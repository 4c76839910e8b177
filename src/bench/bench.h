#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "forerun/engine.h"

namespace forerun {

struct BenchOptions {
  EngineOptions engine;  // max_batch is the number of requests that run together, 1 if unset
  SamplingParams sampling{.max_tokens = 128, .seed = 0, .temperature = 0};
  bool random_weights = false;
  Precision random_format = Precision::kBf16;
  bool skip_loops = false;
  bool brief = false;  // leaves out lookup and the neural drafter on their own
  std::optional<float> simulated_acceptance;
  std::string prompt_file;  // empty for the built-in prompts
  std::optional<int> max_prompts;
  std::optional<int> context;
  std::vector<int> rows;  // empty for the back end's usual range
  int repeats = 5;
  std::vector<int> fixed_drafts;       // to compare the controller with
  std::vector<int> batches;            // compares the drafters at each, in place of engine.max_batch
  std::vector<std::string> exchanges;  // of experts between ranks, to compare
  bool prompts_first = false;          // a batch's clock starts when it has read all its prompts
  bool profile = false;
};

struct RoundCost {
  int rows;  // for each request
  double seconds;
  double relative;         // to a round of one row
  double bandwidth_share;  // the weights and the KV that it must read, over the measured bandwidth
  std::string exchange;    // empty unless they are compared
};

// Each figure is the median of the repeats. Each ratio is the median of the ratios within a repeat.
struct RoundCosts {
  int context;
  double read_bandwidth;
  double peak_flops;
  double prefill_tokens_per_second;
  double prefill_peak_share;
  double library_flops = 0;  // 0 without cuBLAS
  double prefill_library_share = 0;
  std::vector<RoundCost> rounds;
};

// One drafter on one category of prompts.
struct DraftingResult {
  std::string category;
  std::string drafter;
  int requests = 0;
  int changed = 0;  // requests whose tokens or log-probabilities differ from plain decoding's
  int tokens = 0;   // after each request's first, and so the rounds and the seconds
  int rounds = 0;
  int drafted = 0;
  int steps = 0;  // rounds of the whole batch
  double seconds = 0;
  double speedup = 0;
  double first_token_seconds = 0;  // the sum over the runs, each of a request or a batch
  int runs = 0;
  std::vector<TimedPart> parts;
};

struct BenchReport {
  std::string model;
  std::string device;
  std::string hardware;
  int batch;
  bool random_weights;
  std::optional<float> simulated_acceptance;
  RoundCosts costs;
  std::vector<DraftingResult> drafting;
};

// With ranks, it times rounds alone. The others call follow_bench(), as for Engine::follow().
BenchReport run_bench(const BenchOptions& options);
bool follow_bench(const BenchOptions& options);

std::string format_table(const BenchReport& report);
std::string format_json(const BenchReport& report);

// The names that MODEL may have with random weights, separated by commas.
std::string built_in_shapes();

}  // namespace forerun
