#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "base/fail.h"
#include "bench/bench.h"
#include "bench/serving.h"
#include "cli/log.h"
#include "cli/run.h"
#include "cli/terminal.h"

namespace forerun::cli {

struct UrlFlags {
  ServingOptions load;
  std::optional<std::string> api_key;
  std::optional<std::string> plot;
};

// Call this after adding the other flags, since --url excludes all of them but a few shared ones.
inline void add_url_flags(CLI::App& bench, UrlFlags& flags) {
  constexpr auto kShared = std::to_array<std::string_view>({"--help", "MODEL", "--prompts", "--max-prompts",
                                                            "--json", "--max-tokens", "--temperature",
                                                            "--top-k", "--top-p", "--min-p", "--seed"});
  const std::vector<CLI::Option*> others = bench.get_options();
  ServingOptions& load = flags.load;
  CLI::Option* url =
      bench.add_option("--url", load.urls, "Drive this OpenAI server; repeat it to compare servers")
          ->allow_extra_args(false);
  for (CLI::Option* other : others) {
    if (std::ranges::count(kShared, other->get_name()) == 0) url->excludes(other);
  }
  CLI::Option* model = bench.get_option("MODEL")->required(false);
  model->description(model->get_description() +
                     "; with --url, the name to send (default: the server's first)");
  bench
      .add_option("--concurrency", load.concurrency,
                  "The numbers of clients to try, such as 1,8,64 (default: 1)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->needs(url);
  bench
      .add_option("--requests", load.conversations,
                  "Conversations at each concurrency (default: 4 for each client, and every prompt)")
      ->needs(url);
  bench.add_option("--turns", load.turns, "Requests in each conversation")->capture_default_str()->needs(url);
  bench.add_option("--api-key", flags.api_key, "The server's key (default: OPENAI_API_KEY)")->needs(url);
  bench.add_option("--extra-body", load.extra_body, "A JSON object to merge into each request")->needs(url);
  bench.add_option("--plot", flags.plot, "Draw the results in this SVG file")->needs(url);
}

// Throws after the report if any request failed.
inline void bench_url(const UrlFlags& flags, const BenchOptions& shared, const SamplingFlags& given,
                      bool json) {
  ServingOptions options = flags.load;
  options.model = shared.engine.model;
  options.prompt_file = shared.prompt_file;
  options.max_prompts = shared.max_prompts;
  options.sampling = shared.sampling;
  options.sends_top_k = given.top_k.has_value();
  options.sends_min_p = given.min_p.has_value();
  options.on_notice = print_notice;
  // Read directly: CLI11 would count the variable as a use of the flag, and refuse it without --url.
  const char* key = std::getenv("OPENAI_API_KEY");
  options.api_key = flags.api_key.value_or(key != nullptr ? key : "");
  if (flags.plot) {
    const std::filesystem::path path(*flags.plot);
    if (path.extension() != ".svg" ||
        !std::filesystem::is_directory(std::filesystem::absolute(path).parent_path()))
      fail("--plot is {}, but must name an .svg file in a folder that exists", *flags.plot);
  }

  const ServingReport report = run_serving_bench(options);
  emit(json ? format_json(report) : format_table(report));
  if (flags.plot) {
    std::ofstream file(*flags.plot);
    file << format_plot(report) << std::flush;
    if (!file) fail("cannot write {}; give --plot another file", *flags.plot);
  }
  for (const ServingResult& result : report.results) {
    if (result.failures == 0) continue;
    fail("{} of {} requests to {} failed at concurrency {}; the first: {}", result.failures, result.requests,
         report.servers[result.server].url, result.concurrency, result.first_failure);
  }
}

}  // namespace forerun::cli
