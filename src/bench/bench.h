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
  bool skip_loops = false;  // leaves out answers that repeat themselves
  bool brief = false;       // skips the variants with only lookup or only the neural drafter
  std::optional<float> simulated_acceptance;
  std::string prompt_file;  // empty for the built-in prompts
  std::optional<int> max_prompts;
  std::optional<int> context;
  std::vector<int> rows;  // empty for the back end's usual range
  int repeats = 5;
  std::vector<int> fixed_drafts;       // fixed draft counts, as baselines for the controller
  std::vector<int> batches;            // batch sizes to sweep, instead of engine.max_batch
  std::vector<std::string> exchanges;  // the MoE exchanges to compare
  bool prompts_first = false;          // timing starts once the whole batch is prefilled
  bool profile = false;
  bool workloads = false;  // times whole requests, in place of rounds and drafters
};

struct RoundCost {
  int rows;  // for each request
  double seconds;
  double relative;         // to a round of one row
  double bandwidth_share;  // bytes of weights and KV read per second, over the measured bandwidth
  std::string exchange;    // empty without --exchanges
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
  int tokens = 0;   // this, `rounds` and `seconds` leave out each request's first token
  int rounds = 0;   // summed over the requests
  int drafted = 0;
  int steps = 0;  // rounds of the whole batch
  double seconds = 0;
  double speedup = 0;
  double first_token_seconds = 0;  // TTFT, summed over the runs
  int runs = 0;                    // a run is one request, or one whole batch
  std::vector<TimedPart> parts;    // with --profile
};

struct WorkloadResult {
  std::string name;
  double value;
  const char* unit;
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
  std::vector<WorkloadResult> workloads;    // if there are any, `costs` and `drafting` are empty
  std::optional<double> expert_cache_hits;  // the hit rate in `drafting`, with experts in host memory
};

// With several ranks, only rounds are timed. Rank 0 calls run_bench(), and the others follow_bench().
BenchReport run_bench(const BenchOptions& options);
bool follow_bench(const BenchOptions& options);

std::string format_table(const BenchReport& report);
std::string format_json(const BenchReport& report);

// The names that MODEL may have with random weights, separated by commas.
std::string built_in_shapes();

}  // namespace forerun
