#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "bench/bench.h"
#include "io/files.h"

namespace forerun {
namespace {

double ratio(double a, double b) { return b > 0 ? a / b : 0; }

std::string format_parts(const std::vector<DraftingResult>& results) {
  if (results[0].parts.empty()) return "";
  std::string table = "\nmicroseconds a round            running";
  for (const TimedPart& part : results[0].parts) table += fmt::format("{:>13}", part.name);
  for (const DraftingResult& result : results) {
    table += fmt::format("\n{:<16} {:<14} {:>7.1f}", result.category, result.drafter,
                         ratio(result.rounds, result.steps));
    for (const TimedPart& part : result.parts)
      table += fmt::format("{:>13.1f}", 1e6 * ratio(part.seconds, result.steps));
  }
  return table + '\n';
}

std::string title_of(const BenchReport& report) {
  return fmt::format("{}{} on {}", report.model, report.random_weights ? " with RANDOM WEIGHTS" : "",
                     report.hardware);
}

std::string format_workloads(const BenchReport& report) {
  std::string table = title_of(report) + ", without drafts\n";
  for (const auto& [name, value, unit] : report.workloads)
    table += fmt::format("{:<56}{:>12.2f} {}\n", name, value, unit);
  return table;
}

std::string dump(const Json& json) { return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n'; }

}  // namespace

std::string format_table(const BenchReport& report) {
  if (!report.workloads.empty()) return format_workloads(report);
  const RoundCosts& costs = report.costs;
  std::string table = fmt::format("{}, batch {}\n", title_of(report), report.batch);
  table += fmt::format("measured: read bandwidth {:.1f} GB/s, peak {:.0f} GFLOP/s\n",
                       costs.read_bandwidth / 1e9, costs.peak_flops / 1e9);
  table += fmt::format("prefill of {} tokens: {:.0f} tokens/s, {:.0f}% of the peak\n", costs.context,
                       costs.prefill_tokens_per_second, 100 * costs.prefill_peak_share);
  if (costs.library_flops > 0)
    table += fmt::format("that is {:.1f}% of cuBLAS's {:.0f} GFLOP/s\n", 100 * costs.prefill_library_share,
                         costs.library_flops / 1e9);
  table += fmt::format("\na whole round at {} tokens of context\nrows        ms  x 1 row  of bandwidth\n",
                       costs.context);
  for (const RoundCost& round : costs.rounds) {
    table += fmt::format("{:>4}  {:>8.3f}  {:>7.2f}  {:>11.1f}%{}\n", round.rows, 1e3 * round.seconds,
                         round.relative, 100 * round.bandwidth_share,
                         round.exchange.empty() ? "" : "  " + round.exchange);
  }
  if (report.drafting.empty()) return table;

  table +=
      "\nprompts          drafter        requests  tokens/s  x plain  tokens/round  drafts/round  "
      "first token, ms  changed\n";
  for (const DraftingResult& result : report.drafting) {
    table +=
        fmt::format("{:<16} {:<14} {:>8}  {:>8.1f}  {:>7.2f}  {:>12.2f}  {:>12.2f}  {:>15.1f}  {:>7}\n",
                    result.category, result.drafter, result.requests, ratio(result.tokens, result.seconds),
                    result.speedup, ratio(result.tokens, result.rounds), ratio(result.drafted, result.rounds),
                    1e3 * ratio(result.first_token_seconds, result.runs), result.changed);
  }
  table += format_parts(report.drafting);
  if (report.expert_cache_hits)
    table += fmt::format("the GPU's cache had {:.1f}% of the experts used from host memory\n",
                         100 * *report.expert_cache_hits);
  if (report.simulated_acceptance) {
    table += fmt::format(
        "simulated: SIMULATED ACCEPTANCE of {} a token, by a drafter that knows the answers and costs "
        "nothing\n",
        *report.simulated_acceptance);
  }
  return table;
}

std::string format_json(const BenchReport& report) {
  Json json{{"model", report.model},
            {"device", report.device},
            {"hardware", report.hardware},
            {"random_weights", report.random_weights}};
  for (const auto& [name, value, unit] : report.workloads)
    json["workloads"].push_back({{"name", name}, {"value", value}, {"unit", unit}});
  if (!report.workloads.empty()) return dump(json);

  const RoundCosts& costs = report.costs;
  Json rounds = Json::array();
  for (const RoundCost& round : costs.rounds) {
    rounds.push_back({{"rows", round.rows},
                      {"seconds", round.seconds},
                      {"relative_cost", round.relative},
                      {"bandwidth_share", round.bandwidth_share}});
    if (!round.exchange.empty()) rounds.back()["exchange"] = round.exchange;
  }
  Json drafting = Json::array();
  for (const DraftingResult& result : report.drafting) {
    drafting.push_back({{"category", result.category},
                        {"drafter", result.drafter},
                        {"requests", result.requests},
                        {"tokens", result.tokens},
                        {"tokens_per_second", ratio(result.tokens, result.seconds)},
                        {"speedup", result.speedup},
                        {"tokens_per_round", ratio(result.tokens, result.rounds)},
                        {"drafts_per_round", ratio(result.drafted, result.rounds)},
                        {"first_token_seconds", ratio(result.first_token_seconds, result.runs)},
                        {"changed", result.changed}});
    for (const TimedPart& part : result.parts)
      drafting.back()["round_seconds"][part.name] = ratio(part.seconds, result.steps);
  }
  json.update(Json{
      {"batch", report.batch},
      {"context", costs.context},
      {"read_bytes_per_second", costs.read_bandwidth},
      {"peak_flops", costs.peak_flops},
      {"prefill",
       {{"tokens_per_second", costs.prefill_tokens_per_second}, {"peak_share", costs.prefill_peak_share}}},
      {"rounds", rounds},
      {"drafting", drafting}});
  if (costs.library_flops > 0) {
    json["cublas_flops"] = costs.library_flops;
    json["prefill"]["cublas_share"] = costs.prefill_library_share;
  }
  if (report.expert_cache_hits) json["expert_cache_hit_rate"] = *report.expert_cache_hits;
  if (report.simulated_acceptance)
    json["simulated_acceptance"] = Json::parse(fmt::format("{}", *report.simulated_acceptance));
  return dump(json);
}

}  // namespace forerun
