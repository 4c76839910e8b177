#include "bench/round_costs.h"

#include <algorithm>
#include <set>
#include <thread>

#include "base/fail.h"
#include "base/stopwatch.h"
#include "bench/prompts.h"
#include "draft/scripted_drafter.h"
#include "layers/moe.h"
#include "load/device_context.h"
#include "load/sizing.h"
#include "runtime/engine_core.h"
#include "runtime/tokenized_request.h"

namespace forerun {
namespace {

constexpr int kWarmUpRounds = 2;  // fills the device's queue with rounds of the size to be timed
constexpr int kTimedRounds = 6;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

struct RoundKind {
  int rows;
  std::string exchange;
};

struct TimedRound {
  double seconds;
  double experts;  // activated in the round, summed over the layers
};

// Times prefills and rounds on one EngineCore, so that they share one KV cache.
class RoundTimer {
 public:
  RoundTimer(const Model& model, const BenchOptions& options, int context,
             const std::vector<RoundKind>& kinds)
      : model_(model),
        params_(options.sampling),
        context_(context),
        kinds_(kinds),
        rounds_(static_cast<int>(kinds.size()) * (kWarmUpRounds + kTimedRounds)),
        limits_(limits_for(options)),
        drafter_(model.backend(), {limits_.max_batch, limits_.max_length, model.info().vocabulary, 0}),
        core_(model, limits_, {}, &drafter_) {}

  void follow() { core_.follow(); }

  double prefill_seconds() {
    const TokenizedRequest request = random_request(context_, 0, 1);
    const Stopwatch watch;
    core_.add(request);
    while (core_.unfinished() > 0) core_.step();
    return watch.seconds();
  }

  // Times each kind of round. Every draft is wrong, so a round adds one token. The prompts are shortened so
  // that the average context is `context_`.
  std::vector<TimedRound> time_rounds() {
    std::vector<RequestId> ids(limits_.max_batch);
    for (int i = 0; i < limits_.max_batch; ++i)
      ids[i] = core_.add(random_request(std::max(context_ - rounds_ / 2, 1), i, limits_.max_length));
    core_.limit_nodes(0);
    for (std::size_t started = 0; started < ids.size();) started += core_.step().progress.size();

    // Prefill drives a GPU to its power limit, and its clock stays low for a while.
    if (model_.backend().traits().runs_ahead()) std::this_thread::sleep_for(std::chrono::milliseconds(150));

    std::vector<TimedRound> timed;
    for (const auto& [rows, exchange] : kinds_) {
      if (!exchange.empty()) model_.ranks()->forced = exchange_named(exchange);
      core_.limit_nodes(rows);
      for (int i = 0; i < kWarmUpRounds; ++i) core_.step();
      download_expert_count(0);
      const Stopwatch watch;
      for (int i = 0; i < kTimedRounds; ++i) {
        if (core_.step().progress.size() < ids.size())
          fail("the vocabulary is so small that wrong drafts are accepted; lower --rows");
      }
      const double seconds = watch.seconds();
      timed.push_back({seconds / kTimedRounds, experts_activated() / kTimedRounds});
    }
    for (const RequestId id : ids) core_.cancel(id);
    core_.step();  // drains the round in flight
    return timed;
  }

 private:
  void download_expert_count(int index) {
    if (model_.info().moe_layers == 0) return;
    const DeviceSpan<std::uint32_t> counter =
        model_.stack().moe_layers()[0]->touched(core_.runner().memory().lanes[0].activations.workspace);
    model_.backend().download(expert_counts() + index, counter.data, sizeof(std::uint32_t));
  }

  double experts_activated() {
    if (model_.info().expert_parameters == 0) return 0;
    download_expert_count(1);
    const std::unique_ptr<Fence> fence = model_.backend().make_fence();
    fence->record();
    fence->wait();
    return expert_counts()[1] - expert_counts()[0];
  }

  std::uint32_t* expert_counts() const { return static_cast<std::uint32_t*>(expert_counts_.get()); }

  Limits limits_for(const BenchOptions& options) const {
    const int batch = options.engine.max_batch.value_or(1);
    const int nodes = kinds_.back().rows;
    Limits limits{.max_batch = batch,
                  .max_length = context_ + 2 * rounds_,  // with room for drafts that are right by chance
                  .prefill_chunk = options.engine.prefill_chunk.value_or(std::min(
                      largest_chunk(model_), std::max(context_, model_.backend().traits().prefill_chunk))),
                  .drafts = {nodes, batch * nodes},
                  .kv_shards = model_.rank_layout().dcp};
    const double blocks = static_cast<double>(batch) * (limits.blocks_per_sequence() + 1);
    const double bytes = round_bytes(
        model_, nullptr, limits, static_cast<int>(std::min(blocks, 1.0 * kMaxCacheTokens / kBlockTokens)));
    const auto free = static_cast<double>(model_.free_memory());
    if (bytes > free || blocks * kBlockTokens > kMaxCacheTokens) {
      fail(
          "not enough memory: timing these rounds takes {}, and {} is free; lower --max-batch, --context or "
          "--rows",
          format_bytes(bytes), format_bytes(free));
    }
    limits.blocks = static_cast<int>(blocks);
    return limits;
  }

  TokenizedRequest random_request(int length, int seed, int max_tokens) {
    const int vocabulary = model_.info().vocabulary;
    params_.max_tokens = max_tokens;
    return make_tokenized_request(random_prompt(length, vocabulary, seed), params_, vocabulary,
                                  limits_.max_length);
  }

  const Model& model_;
  SamplingParams params_;
  int context_;
  std::vector<RoundKind> kinds_;
  int rounds_;
  Limits limits_;
  ScriptedDrafter drafter_;
  EngineCore core_;
  Memory expert_counts_ = model_.backend().allocate_download_target(2 * sizeof(std::uint32_t));
};

double prefill_flops(const ModelInfo& model, double length) {
  double attention = 0;
  for (const AttentionStats& layer : model.attention) {
    const int width = layer.mla ? layer.mla->kv_lora_rank + layer.mla->rope_dim / 2 : layer.heads.head_dim;
    const double beyond = layer.window > 0 ? std::max(length - layer.window, 0.0) : 0;
    const double entries = layer.ratio > 0 ? length / layer.ratio : 0;
    attention += (length * length - beyond * beyond + length * entries) * layer.heads.queries * width;
  }
  return 2 * (length * static_cast<double>(model.active_parameters()) + attention +
              static_cast<double>(model.head_parameters()));
}

// The bytes of weights and KV that one round reads, if it activates `experts` over all layers.
double bytes_read(const Model& model, int context, int batch, double experts) {
  const ModelInfo& info = model.info();
  double bytes = static_cast<double>(model.step_bytes()) + batch * info.state_bytes;
  for (const AttentionStats& layer : info.attention) {
    const MlaShape mla = layer.mla.value_or(MlaShape{});
    const double index = 2.0 * mla.index_head_dim;
    if (layer.ratio > 0) {
      const int entries = context / layer.ratio;
      const int keys =
          std::min(layer.window, context) + (index > 0 ? std::min(entries, mla.index_top_k) : entries);
      bytes +=
          batch * ((layer.token_bytes() - index) * keys + (entries > mla.index_top_k ? index * entries : 0));
      continue;
    }
    const int most = mla.index_top_k > 0 ? mla.index_top_k : layer.window > 0 ? layer.window : context;
    bytes += batch * ((layer.token_bytes() - index) * std::min(most, context) +
                      (context > mla.index_top_k ? index * context : 0));
  }
  for (const Moe* moe : model.stack().moe_layers())
    bytes += (experts / info.moe_layers - moe->experts_per_row()) * static_cast<double>(moe->expert_bytes());
  return bytes;
}

}  // namespace

RoundCosts measure_round_costs(const Model& model, const BenchOptions& options) {
  const bool runs_ahead = model.backend().traits().runs_ahead();
  const ModelInfo& info = model.info();
  const int context = options.context.value_or(std::min(runs_ahead ? 1024 : 256, info.max_length));
  if (context > info.max_length)
    fail("--context is {}, but the model's context has {} tokens", context, info.max_length);
  std::set<int> sizes(options.rows.begin(), options.rows.end());
  if (sizes.empty()) sizes = runs_ahead ? std::set{8, 16, 32, 64} : std::set{2, 4, 8, 16};
  sizes.insert(1);

  std::vector<RoundKind> kinds;
  for (const std::string& name : options.exchanges)
    check_exchange(*model.ranks(), info, exchange_named(name));
  for (const int rows : sizes) {
    for (const std::string& name : options.exchanges) kinds.push_back({rows, name});
    if (options.exchanges.empty()) kinds.push_back({rows, ""});
  }

  const bool follows = model.ranks() != nullptr && model.ranks()->rank() > 0;
  const std::unique_ptr<Ceilings> ceilings = follows ? nullptr : model.backend().ceilings();
  RoundTimer timer(model, options, context, kinds);
  if (follows) {
    timer.follow();
    return {};
  }

  std::vector<double> bandwidth;
  std::vector<double> peak;
  std::vector<double> prefill;
  std::vector<std::vector<TimedRound>> rounds;
  for (int repeat = 0; repeat < options.repeats; ++repeat) {
    peak.push_back(ceilings->peak_flops());
    prefill.push_back(timer.prefill_seconds());
    rounds.push_back(timer.time_rounds());
    bandwidth.push_back(ceilings->read_bandwidth());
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
                   .prefill_peak_share =
                       median_of([&](int r) { return prefill_flops(info, context) / prefill[r] / peak[r]; })};
  costs.library_flops = ceilings->library_flops();  // cuBLAS runs last, since it heats the GPU
  if (costs.library_flops > 0)
    costs.prefill_library_share = prefill_flops(info, context) / median(prefill) / costs.library_flops;
  const int batch = options.engine.max_batch.value_or(1);
  for (const RoundKind& kind : kinds) {
    const std::size_t index = costs.rounds.size();
    const auto seconds = [&](int r) { return rounds[r][index].seconds; };
    const auto bytes = [&](int r) { return bytes_read(model, context, batch, rounds[r][index].experts); };
    costs.rounds.push_back(
        {.rows = kind.rows,
         .seconds = median_of(seconds),
         .relative = median_of([&](int r) { return seconds(r) / rounds[r][0].seconds; }),
         .bandwidth_share = median_of([&](int r) { return bytes(r) / seconds(r) / bandwidth[r]; }),
         .exchange = kind.exchange});
  }
  return costs;
}

}  // namespace forerun
