#include "bench/bench.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "bench/compare_drafters.h"
#include "bench/round_costs.h"
#include "bench/shapes.h"
#include "bench/tower_speed.h"
#include "bench/workloads.h"
#include "io/gguf/file.h"
#include "load/device_context.h"
#include "load/loaded_model.h"
#include "load/options.h"
#include "load/sizing.h"
#include "load/sources.h"
#include "models/registry.h"
#include "runtime/tokenized_request.h"

namespace forerun {
namespace {

bool wants_random_drafter(const BenchOptions& options) {
  return options.random_weights && (options.engine.draft == "eagle3" || options.engine.draft == "dspark");
}

void check(const BenchOptions& options) {
  EngineOptions engine = options.engine;
  if (wants_random_drafter(options)) engine.draft = "auto";
  check_options(engine);
  check_sampling(options.sampling);
  for (const int rows : options.rows) check_range("--rows", rows, 1, kMaxNodes);
  for (const int drafts : options.fixed_drafts) check_range("--fixed", drafts, 1, kMaxNodes - 1);
  for (const int batch : options.batches) check_range("--batches", batch, 1, 1 << 20);
  if (options.workloads && wants_ranks(engine.parallel))
    fail("--workloads runs on one rank; leave out the parallelism flags, or use bench --url on a server");
  if (engine.parallel.pipeline > 1)
    fail("a pipeline's speed depends on its load; use bench --url on a server");
  check_range("--repeats", options.repeats, 1, 1000);
  check_range("--context", options.context, 1, 1 << 24);
  check_range("--max-prompts", options.max_prompts, 0, 1 << 30);
  if (const float chance = options.simulated_acceptance.value_or(0); !(chance >= 0 && chance <= 1))
    fail("--simulate-acceptance is {}, but must be a probability, from 0 to 1", chance);
}

// The spec of a model without weights: a built-in shape, or a lone config.json.
std::optional<DecoderSpec> bare_shape(const BenchOptions& options) {
  const std::string& name = options.engine.model;
  std::optional<DecoderSpec> shape = std::filesystem::exists(name) ? std::nullopt : find_shape(name);
  if (shape && !options.random_weights)
    fail("{} is a built-in shape, which has no weights; add --random-weights", name);
  if (options.random_weights && std::filesystem::is_regular_file(name) && !gguf::is_file(name))
    return read_decoder_spec(read_json(name), name);
  return shape;
}

std::vector<BenchPrompt> random_prompts(const BenchOptions& options, int vocabulary, int max_length) {
  std::vector<BenchPrompt> prompts;
  const int length = std::min(options.context.value_or(256), max_length / 2);
  for (int i = 0; i < options.max_prompts.value_or(options.engine.max_batch.value_or(1)); ++i) {
    prompts.push_back({"random tokens", make_tokenized_request(random_prompt(length, vocabulary, i),
                                                               options.sampling, vocabulary, max_length)});
  }
  return prompts;
}

// Repeats the prompts to fill a batch. They get one category, since a batch is timed as a whole.
void fill_batch(std::vector<BenchPrompt>& prompts, int batch, const std::string& category) {
  for (std::size_t i = 0; i < prompts.size() && std::ssize(prompts) < batch; ++i)
    prompts.push_back(prompts[i]);
  for (BenchPrompt& prompt : prompts) prompt.category = category;
}

// The cache gets what it would in an engine.
void size_expert_cache(const Model& model, const DraftModel* neural, const EngineOptions& options) {
  if (model.host_layers().empty()) return;
  const std::size_t bytes = choose_limits(model, neural, options, [](auto&) {}).expert_cache_bytes;
  model.backend().host_weights()->resize_cache(bytes);
  if (bytes == 0) return;
  notifier_of(options)(
      fmt::format("the GPU's cache of experts has up to {}", format_bytes(static_cast<double>(bytes))));
}

// `options` name local paths. The folder's path is empty for a model without weights.
BenchReport bench_local(const BenchOptions& options, const DeviceContext& device,
                        const ModelFolder& model_folder) {
  const Notify notify = notifier_of(options.engine);
  Backend* const backend = device.backend.get();
  const bool has_ranks = device.ranks != nullptr;
  const std::filesystem::path& folder = model_folder.path;
  const DecoderConfig& config = model_folder.spec.config;
  check_range("--max-model-len", options.engine.max_model_len, 2, config.max_length);
  const int max_length = options.engine.max_model_len.value_or(config.max_length);

  // Random weights get random token ids, unless --prompts is given.
  std::optional<ModelText> text;
  if (!folder.empty() && (!options.random_weights || !options.prompt_file.empty()))
    text.emplace(folder, config.vocabulary, notify);
  if (!text && !options.prompt_file.empty())
    fail("--prompts needs a model folder, for its tokenizer; name one or leave the flag out");
  const bool has_text = text && !options.workloads && (text->tokenizer() || !options.prompt_file.empty());
  const std::vector<BenchPrompt> prompts =
      has_text ? load_prompts(options, *text, config.vocabulary, max_length) : std::vector<BenchPrompt>();

  LoadedModel loaded(
      options.engine, device, model_folder,
      options.random_weights ? make_random_tensors(0, !config.tied_head, options.random_format) : nullptr);
  const Model& model = loaded.model();
  BenchReport report{.device = backend->traits().name,
                     .hardware = backend->traits().detail,
                     .batch = options.engine.max_batch.value_or(1),
                     .random_weights = options.random_weights,
                     .simulated_acceptance = options.simulated_acceptance};
  if (options.workloads) {
    size_expert_cache(model, nullptr, options.engine);
    report.workloads = run_workloads(model, options);
    return report;
  }

  std::unique_ptr<DraftModel> random_drafter;
  if (has_ranks) {
    notify("with ranks, only rounds are timed; bench --url compares servers with any drafter");
  } else if (wants_random_drafter(options)) {
    random_drafter = make_random_drafter(options.engine, model, loaded.tensors());
  } else {
    loaded.load_drafter();
  }
  const DraftModel* neural = random_drafter ? random_drafter.get() : loaded.neural();

  size_expert_cache(model, neural, options.engine);
  report.costs = measure_round_costs(model, options);
  if (has_ranks) return report;
  const HostWeights* host = backend->host_weights();
  const HostWeights::CacheCounts before = host != nullptr ? host->cache_counts() : HostWeights::CacheCounts{};
  const bool sweeps = !options.batches.empty();
  for (const int batch : sweeps ? options.batches : std::vector{report.batch}) {
    BenchOptions own = options;
    own.engine.max_batch = batch;
    std::vector<BenchPrompt> filled = has_text ? prompts : random_prompts(own, config.vocabulary, max_length);
    if (sweeps || batch > 1) fill_batch(filled, batch, sweeps ? fmt::format("batch {}", batch) : "all");
    std::ranges::move(
        compare_drafters(model, neural, own, filled, text ? text->eos_tokens() : std::vector<Token>()),
        std::back_inserter(report.drafting));
  }
  if (const auto [uses, hits] = host != nullptr ? host->cache_counts() : before; uses > before.uses)
    report.expert_cache_hits =
        static_cast<double>(hits - before.hits) / static_cast<double>(uses - before.uses);
  return report;
}

BenchReport bench_tower(const BenchOptions& options) {
  if (!options.random_weights || wants_ranks(options.engine.parallel))
    fail("{} is a built-in shape for one rank, and has no weights; use --random-weights alone", kTowerShape);
  const DeviceContext device = open_device(options.engine, {}, notifier_of(options.engine));
  return {.model = kTowerShape,
          .device = device.backend->traits().name,
          .hardware = device.backend->traits().detail,
          .random_weights = true,
          .workloads = measure_tower(*device.backend, options)};
}

}  // namespace

BenchReport run_bench(const BenchOptions& options) {
  check(options);
  if (options.engine.model == kTowerShape) return bench_tower(options);
  const std::optional<DecoderSpec> shape = bare_shape(options);
  const bool drafts = !options.workloads && !wants_ranks(options.engine.parallel) &&
                      !wants_random_drafter(options) && loads_drafter(options.engine);
  Sources sources(options.engine, {.drafter = drafts, .weights = !options.random_weights, .shape = shape});
  const DeviceContext device =
      open_device(options.engine, [&] { return sources.spec(); }, notifier_of(options.engine));
  if (!device.ranks && !options.exchanges.empty())
    fail("--exchanges needs ranks; add --ep, and run it with mpirun");
  BenchReport report;
  sources.load(device, [&](const EngineOptions& local) {
    BenchOptions own = options;
    own.engine = local;
    report = bench_local(own, device, shape ? ModelFolder{{}, *shape} : open_model_folder(local.model));
  });
  report.model = options.engine.model;
  return report;
}

bool follow_bench(const BenchOptions& options) {
  return work_as_follower(options.engine, [&](const EngineOptions& quiet) {
    BenchOptions own = options;
    own.engine = quiet;
    run_bench(own);
  });
}

}  // namespace forerun
