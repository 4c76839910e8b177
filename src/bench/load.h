#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "forerun/request.h"

namespace forerun {

struct LoadOptions {
  std::vector<std::string> urls;
  std::string model;  // empty for each server's first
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

struct LoadServer {
  std::string url;  // without /v1
  std::string model;
};

inline constexpr std::array kPercentiles{50, 90, 99};

// Seconds at each of kPercentiles. Nothing if there were no samples.
using Latency = std::optional<std::array<double, kPercentiles.size()>>;

// One server at one concurrency. Failed requests count only in the first figures.
struct LoadResult {
  int server;
  int concurrency;
  int requests = 0;
  int failures = 0;
  std::string first_failure;
  double seconds = 0;
  long prompt_tokens = 0;
  long output_tokens = 0;
  std::optional<double> cached_share;
  Latency first_token;
  Latency per_token;
  Latency chunk_gap;

  double tokens_per_second() const { return output_tokens / seconds; }
  double requests_per_second() const { return (requests - failures) / seconds; }
};

struct LoadReport {
  std::vector<LoadServer> servers;
  int turns;
  std::vector<LoadResult> results;  // level by level, each with all servers in order
};

// Drives OpenAI servers in a closed loop. A request that fails is counted; a server that is not there throws.
LoadReport run_load(const LoadOptions& options);

std::string format_table(const LoadReport& report);
std::string format_json(const LoadReport& report);
std::string format_plot(const LoadReport& report);  // an SVG document

}  // namespace forerun
