#include "bench/round_costs.h"

#include <algorithm>
#include <deque>
#include <set>

#include "base/fail.h"
#include "base/stopwatch.h"
#include "bench/prompts.h"
#include "draft/scripted_drafter.h"
#include "engine/generator.h"
#include "engine/jobs.h"

namespace forerun {
namespace {

constexpr int kWarmUpRounds =
    2;  // after them the device is busy, and has no round of another size in its queue
constexpr int kTimedRounds = 6;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

Limits limits_for(const Model& model, const BenchOptions& options, int batch, int max_length, int nodes) {
  Limits limits{.max_batch = batch,
                .max_length = max_length,
                .prompt_chunk = options.engine.prefill_chunk.value_or(model.backend().traits().prompt_chunk),
                .drafts = {nodes, batch * nodes, batch * nodes}};
  limits.blocks = batch * (limits.blocks_per_sequence() + 1);
  return limits;
}

// Requests that stay in decoding, with full trees in which every guess is wrong: a round adds one token to
// each.
class SteadyRounds {
 public:
  SteadyRounds(const Model& model, const BenchOptions& options, int context, int rows)
      : limits_(
            limits_for(model, options, options.engine.max_batch.value_or(1), context + slack(options), rows)),
        drafter_(model.backend(), {limits_.max_batch, limits_.max_length, model.config().vocabulary, 0}),
        generator_(model, limits_, {}, rows > 1 ? &drafter_ : nullptr) {
    // The context grows as the repeats go on, and passes the stated one half way.
    const int length = std::max(context - options.repeats * (kWarmUpRounds + kTimedRounds) / 2, 1);
    SamplingParams params = options.sampling;
    params.max_tokens.reset();
    for (int i = 0; i < limits_.max_batch; ++i) {
      generator_.add(make_job(random_prompt(length, model.config().vocabulary, i), params,
                              model.config().vocabulary, limits_.max_length));
    }
    while (std::ssize(generator_.step().progress) < limits_.max_batch) {
    }
  }

  double seconds_per_round() {
    for (int i = 0; i < kWarmUpRounds; ++i) generator_.step();
    const Stopwatch watch;
    for (int i = 0; i < kTimedRounds; ++i)
      FORERUN_CHECK(std::ssize(generator_.step().progress) == limits_.max_batch);
    return watch.seconds() / kTimedRounds;
  }

 private:
  // Room for all rounds, for those that early requests run while later ones prefill, and for lucky guesses.
  static int slack(const BenchOptions& options) {
    const int chunks = options.engine.max_batch.value_or(1) *
                       ceil_div(options.context.value_or(1024), options.engine.prefill_chunk.value_or(128));
    return kMaxNodes + 4 * (chunks + options.repeats * (kWarmUpRounds + kTimedRounds));
  }

  Limits limits_;
  ScriptedDrafter drafter_;
  Generator generator_;
};

double seconds_to_prefill(Generator& generator, const ModelConfig& config, int length) {
  const Job job = make_job(random_prompt(length, config.vocabulary, 0), {.max_tokens = 1, .temperature = 0},
                           config.vocabulary, length + 1);
  const Stopwatch watch;
  generator.add(job);
  while (generator.scheduler().unfinished() > 0) generator.step();
  return watch.seconds();
}

double prefill_flops(const ModelConfig& config, double length) {
  const double attention =
      length * length * config.heads.queries * config.heads.width * static_cast<double>(config.layers.size());
  return 2 * (length * static_cast<double>(config.layer_parameters()) + attention +
              static_cast<double>(config.head_parameters()));
}

double round_bytes(const ModelConfig& config, int context, int batch) {
  double values = static_cast<double>(config.layer_parameters() + config.head_parameters());
  for (const LayerConfig& layer : config.layers) {
    values += 2.0 * config.heads.kv * config.heads.width * batch *
              (layer.window > 0 ? std::min(layer.window, context) : context);
  }
  return values * sizeof(Bf16);
}

}  // namespace

RoundCosts measure_round_costs(const Model& model, const BenchOptions& options) {
  const bool queued = model.backend().traits().queued;
  const ModelConfig& config = model.config();
  const int context = options.context.value_or(std::min(queued ? 1024 : 256, config.max_length));
  if (context > config.max_length)
    fail("--context is {}, but the model's context has {} tokens", context, config.max_length);
  std::set<int> sizes(options.rows.begin(), options.rows.end());
  if (sizes.empty()) sizes = queued ? std::set{8, 16, 32, 64} : std::set{2, 4, 8, 16};
  sizes.insert(1);

  const std::unique_ptr<Ceilings> ceilings = model.backend().ceilings();
  Generator prefiller(model, limits_for(model, options, 1, context + 1, 1), {}, nullptr);
  std::deque<SteadyRounds> steady;
  for (const int rows : sizes) steady.emplace_back(model, options, context, rows);

  std::vector<double> bandwidth;
  std::vector<double> peak;
  std::vector<double> prefill;
  std::vector<std::vector<double>> rounds(sizes.size());
  for (int repeat = 0; repeat < options.repeats; ++repeat) {
    bandwidth.push_back(ceilings->read_bandwidth());
    for (std::size_t i = 0; i < sizes.size(); ++i) rounds[i].push_back(steady[i].seconds_per_round());
    peak.push_back(ceilings->peak_flops());
    prefill.push_back(seconds_to_prefill(prefiller, config, context));
  }

  const auto median_of = [&](auto figure) {
    std::vector<double> values(options.repeats);
    for (int repeat = 0; repeat < options.repeats; ++repeat) values[repeat] = figure(repeat);
    return median(values);
  };
  RoundCosts costs{.context = context,
                   .read_bandwidth = median(bandwidth),
                   .peak_flops = median(peak),
                   .prefill_tokens_per_second = context / median(prefill),
                   .prefill_peak_share = median_of(
                       [&](int r) { return prefill_flops(config, context) / prefill[r] / peak[r]; })};
  const double bytes = round_bytes(config, context, options.engine.max_batch.value_or(1));
  for (const int rows : sizes) {
    const std::vector<double>& seconds = rounds[costs.rounds.size()];
    costs.rounds.push_back(
        {.rows = rows,
         .seconds = median(seconds),
         .relative = median_of([&](int r) { return seconds[r] / rounds[0][r]; }),
         .bandwidth_share = median_of([&](int r) { return bytes / seconds[r] / bandwidth[r]; })});
  }
  return costs;
}

}  // namespace forerun
