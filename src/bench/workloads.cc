#include "bench/workloads.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "base/fail.h"
#include "base/stopwatch.h"
#include "bench/prompts.h"
#include "load/kv_tiers.h"
#include "load/options.h"
#include "load/sizing.h"
#include "runtime/engine_core.h"
#include "runtime/tokenized_request.h"

namespace forerun {
namespace {

constexpr int kLongPrompts = 32;  // the long prompt is as long as this many ordinary ones

// What a long prompt's prefill does to other requests.
struct Interference {
  double longest_pause = 0;
  double short_first_token = 0;
};

class WorkloadTimer {
 public:
  WorkloadTimer(const Model& model, const Limits& limits, SamplingParams params)
      : vocabulary_(model.info().vocabulary),
        max_length_(limits.max_length),
        params_(std::move(params)),
        core_(model, limits, {}, nullptr) {}

  // The time from the arrival of `count` requests to the end of the last.
  double seconds(int count, int length, int tokens) {
    for (int i = 0; i < count; ++i) add(length, tokens);
    return seconds_to_finish();
  }

  double step_seconds(int batch, int length, int tokens) {
    for (int i = 0; i < batch; ++i) add(length, tokens + 1);
    core_.limit_nodes(0);
    for (int started = 0; started < batch;) started += static_cast<int>(core_.step().progress.size());
    core_.limit_nodes(1);
    return seconds_to_finish() / tokens;
  }

  // One request streams, then the long prompt arrives, and a round later the short one.
  Interference interference(int long_length, int short_length) {
    const RequestId stream = add(1, max_length_ - 1);
    while (core_.step().progress.empty()) {
    }
    const RequestId long_prompt = add(long_length, 1);
    std::optional<RequestId> short_prompt;
    Stopwatch pause;
    Stopwatch waiting;
    Interference found;
    for (int left = 2; left > 0;) {
      for (const Progress& progress : core_.step().progress) {
        if (progress.id == stream)
          found.longest_pause = std::max(found.longest_pause, std::exchange(pause, {}).seconds());
        if (progress.id == short_prompt) found.short_first_token = waiting.seconds();
        if (progress.id == short_prompt || progress.id == long_prompt) --left;
      }
      if (short_prompt) continue;
      short_prompt = add(short_length, 1);
      waiting = {};
    }
    core_.cancel(stream);
    core_.step();  // drains the round in flight
    return found;
  }

  // The time to the first token of a prompt that `others` of its length have pushed out of the device's
  // cache.
  double returning_seconds(int length, int others) {
    const std::uint64_t own = seed_;
    for (int i = 0; i <= others; ++i) seconds(1, length, 1);
    const std::uint64_t next = std::exchange(seed_, own);
    const double time = seconds(1, length, 1);
    seed_ = next;
    return time;
  }

 private:
  RequestId add(int length, int tokens) {
    params_.max_tokens = tokens;
    return core_.add(make_tokenized_request(random_prompt(length, vocabulary_, seed_++), params_, vocabulary_,
                                            max_length_));
  }

  double seconds_to_finish() {
    const Stopwatch watch;
    while (core_.unfinished() > 0) core_.step();
    return watch.seconds();
  }

  int vocabulary_;
  int max_length_;
  SamplingParams params_;
  std::uint64_t seed_ = 0;
  EngineCore core_;
};

struct WorkloadSizes {
  int batch;
  int length;
  int tokens;
  int long_length;
};

std::vector<WorkloadResult> time_requests(const Model& model, const Limits& limits,
                                          const SamplingParams& sampling, WorkloadSizes sizes) {
  const auto [batch, length, tokens, long_length] = sizes;
  WorkloadTimer timer(model, limits, sampling);
  std::vector<WorkloadResult> results;
  for (const int size : std::set{1, ceil_div(batch, 4), batch}) {
    timer.seconds(size, ceil_div(length, 16), std::min(tokens, 8));  // a GPU captures its graphs
    results.push_back(
        {fmt::format("step at batch {}", size), 1e3 * timer.step_seconds(size, length, tokens), "ms"});
  }
  const int prompts = batch / 2;
  results.push_back({fmt::format("{} prompts of {}", prompts, length),
                     1.0 * prompts * length / timer.seconds(prompts, length, 1), "tokens/s"});
  results.push_back(
      {fmt::format("first token after {}", long_length), 1e3 * timer.seconds(1, long_length, 1), "ms"});
  const int requests = 3 * batch;
  results.push_back({fmt::format("mixed: {} requests of {} in and {} out", requests, length, tokens),
                     1.0 * requests * tokens / timer.seconds(requests, length, tokens), "output tokens/s"});
  const int short_length = ceil_div(length, 8);
  const auto [pause, first_token] = timer.interference(long_length, short_length);
  results.push_back(
      {fmt::format("beside a prompt of {}: a stream's longest pause", long_length), 1e3 * pause, "ms"});
  results.push_back({fmt::format("beside a prompt of {}: first token after {}", long_length, short_length),
                     1e3 * first_token, "ms"});
  return results;
}

// Times two engines in turns, with and without the host tier, whose prefix caches are full.
void add_host_tier(const Model& model, EngineOptions engine, const SamplingParams& sampling,
                   WorkloadSizes sizes, std::vector<WorkloadResult>& results) {
  const auto [batch, length, tokens, long_length] = sizes;
  engine.prefix_cache = true;
  engine.kv_cache_tokens =
      std::max(batch * (length + tokens + 3 * kBlockTokens), engine.max_model_len.value_or(0));
  Limits limits = choose_limits(model, nullptr, engine, notifier_of(engine));
  if (2.5 * round_bytes(model, nullptr, limits, limits.blocks) > static_cast<double>(model.free_memory()))
    return;
  WorkloadTimer plain(model, limits, sampling);
  limits.tiers = choose_host_tier(model, nullptr, engine, limits).limits;
  WorkloadTimer tiered(model, limits, sampling);
  const int others = ceil_div(*engine.kv_cache_tokens, long_length);
  results.push_back({fmt::format("first token after {} from host memory", long_length),
                     1e3 * tiered.returning_seconds(long_length, others), "ms"});

  constexpr int kTurns = 3;
  const auto compare = [&](const std::string& name, auto seconds_of) {
    std::array<double, kTurns + 1> ratios{};  // the first turn fills the caches, and captures the graphs
    for (double& ratio : ratios) {
      const double without = seconds_of(plain);
      ratio = seconds_of(tiered) / without;
    }
    results.push_back({name + ", spilling to the host",
                       std::reduce(ratios.begin() + 1, ratios.end()) / kTurns, "times the time"});
  };
  compare(fmt::format("step at batch {}", batch),
          [&](WorkloadTimer& timer) { return timer.step_seconds(sizes.batch, sizes.length, sizes.tokens); });
  compare("mixed",
          [&](WorkloadTimer& timer) { return timer.seconds(3 * sizes.batch, sizes.length, sizes.tokens); });
}

}  // namespace

std::vector<WorkloadResult> run_workloads(const Model& model, const BenchOptions& options) {
  const bool runs_ahead = model.backend().traits().runs_ahead();
  const int batch = options.engine.max_batch.value_or(runs_ahead ? 64 : 8);
  const int length = options.context.value_or(runs_ahead ? 1024 : 256);
  const int tokens = options.sampling.max_tokens.value_or(128);
  const int model_length = options.engine.max_model_len.value_or(model.info().max_length);
  if (tokens >= model_length - length)
    fail("--context {} and --max-tokens {} need more than the context of {} tokens; lower them", length,
         tokens, model_length);
  if (batch < 3) fail("--max-batch is {}, but --workloads runs at least 3 requests at once; raise it", batch);
  const int long_length = std::min(kLongPrompts * length, model_length - 1);

  EngineOptions engine = options.engine;
  engine.draft = "none";
  engine.prefix_cache = false;
  engine.max_batch = batch;
  engine.max_model_len = std::max(long_length, length + tokens) + 1;
  const Limits limits = choose_limits(model, nullptr, engine, notifier_of(engine));
  if (limits.blocks < batch * (ceil_div(length + tokens + 1, kBlockTokens) + 1))
    fail("not enough memory for the KV cache of {} requests; lower --max-batch or --context", batch);
  const WorkloadSizes sizes{batch, length, tokens, long_length};
  std::vector<WorkloadResult> results = time_requests(model, limits, options.sampling, sizes);
  if (model.backend().traits().has_own_memory) add_host_tier(model, engine, options.sampling, sizes, results);
  return results;
}

}  // namespace forerun
