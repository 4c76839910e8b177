#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "forerun/request.h"

namespace forerun {

struct ServingOptions {
  std::vector<std::string> urls;
  std::string model;  // empty for the first model that each server lists
  std::string api_key;
  std::vector<int> concurrency{1};
  std::optional<int> conversations;  // at each concurrency
  int turns = 1;
  std::string prompt_file;  // empty for the built-in prompts
  std::optional<int> max_prompts;
  SamplingParams sampling;
  bool sends_top_k = false;  // these two are not OpenAI's, so a strict server refuses them
  bool sends_min_p = false;
  std::string extra_body = "{}";
  std::function<void(const std::string&)> on_notice;
};

struct ServedModel {
  std::string url;  // without /v1
  std::string model;
};

inline constexpr std::array kPercentiles{50, 90, 99};

// Seconds at each of kPercentiles. Nothing if there were no samples.
using Latency = std::optional<std::array<double, kPercentiles.size()>>;

// One server at one concurrency. Failed requests count only in `requests` and `failures`.
struct ServingResult {
  int server;
  int concurrency;
  int requests = 0;
  int failures = 0;
  std::string first_failure;
  double seconds = 0;
  long prompt_tokens = 0;
  long output_tokens = 0;
  std::optional<double> cached_share;
  Latency first_token;  // TTFT
  Latency per_token;    // TPOT
  Latency chunk_gap;    // ITL

  double tokens_per_second() const { return output_tokens / seconds; }
  double requests_per_second() const { return (requests - failures) / seconds; }
};

struct ServingReport {
  std::vector<ServedModel> servers;
  int turns;
  std::vector<ServingResult> results;  // by concurrency, then by server
};

// `forerun bench --url`: a closed-loop load test of OpenAI-compatible servers. A failed request is counted;
// an unreachable server throws.
ServingReport run_serving_bench(const ServingOptions& options);

std::string format_table(const ServingReport& report);
std::string format_json(const ServingReport& report);
std::string format_plot(const ServingReport& report);  // an SVG document

}  // namespace forerun
