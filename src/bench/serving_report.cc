#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "bench/serving.h"
#include "io/files.h"

namespace forerun {
namespace {

std::string latency_cells(const Latency& latency) {
  std::string cells = " ";
  for (std::size_t i = 0; i < kPercentiles.size(); ++i) {
    const double ms = latency ? 1e3 * (*latency)[i] : 0;
    cells += latency ? fmt::format(" {:>7.{}f}", ms, ms < 100 ? 2 : 0) : fmt::format(" {:>7}", "-");
  }
  return cells;
}

Json latency_json(const Latency& latency) {
  Json json;
  if (!latency) return json;
  for (std::size_t i = 0; i < kPercentiles.size(); ++i)
    json[fmt::format("p{}", kPercentiles[i])] = (*latency)[i];
  return json;
}

}  // namespace

std::string format_table(const ServingReport& report) {
  std::string table, percentiles = " ", failures;
  for (std::size_t i = 0; i < report.servers.size(); ++i)
    table += fmt::format("server {}: {} at {}\n", i + 1, report.servers[i].model, report.servers[i].url);
  if (report.turns > 1) table += fmt::format("conversations of {} turns\n", report.turns);
  for (const int percent : kPercentiles) percentiles += fmt::format(" {:>7}", fmt::format("p{}", percent));
  const std::string_view columns = "clients  server  requests  failed  tokens/s  requests/s  cached";
  table += fmt::format("\n{:{}}{:>25}{:>25}{:>25}\n", "", columns.size(), "first token, ms", "per token, ms",
                       "chunk gap, ms");
  table += fmt::format("{0}{1}{1}{1}\n", columns, percentiles);
  for (const ServingResult& result : report.results) {
    table += fmt::format("{:>7}  {:>6}  {:>8}  {:>6}  {:>8.1f}  {:>10.2f}  {:>6}{}{}{}\n", result.concurrency,
                         result.server + 1, result.requests, result.failures, result.tokens_per_second(),
                         result.requests_per_second(),
                         result.cached_share ? fmt::format("{:.1f}%", 100 * *result.cached_share) : "-",
                         latency_cells(result.first_token), latency_cells(result.per_token),
                         latency_cells(result.chunk_gap));
    if (result.failures > 0) {
      failures += fmt::format("first failure of server {} at concurrency {}: {}\n", result.server + 1,
                              result.concurrency, result.first_failure);
    }
  }
  return failures.empty() ? table : table + '\n' + failures;
}

std::string format_json(const ServingReport& report) {
  Json results = Json::array();
  for (const ServingResult& result : report.results) {
    results.push_back({{"url", report.servers[result.server].url},
                       {"model", report.servers[result.server].model},
                       {"concurrency", result.concurrency},
                       {"requests", result.requests},
                       {"failures", result.failures},
                       {"first_failure", result.failures > 0 ? Json(result.first_failure) : Json()},
                       {"seconds", result.seconds},
                       {"prompt_tokens", result.prompt_tokens},
                       {"output_tokens", result.output_tokens},
                       {"tokens_per_second", result.tokens_per_second()},
                       {"requests_per_second", result.requests_per_second()},
                       {"cached_share", result.cached_share ? Json(*result.cached_share) : Json()},
                       {"first_token_seconds", latency_json(result.first_token)},
                       {"per_token_seconds", latency_json(result.per_token)},
                       {"chunk_gap_seconds", latency_json(result.chunk_gap)}});
  }
  const Json json{{"turns", report.turns}, {"results", results}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace forerun
