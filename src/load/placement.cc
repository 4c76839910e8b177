#include "load/placement.h"

#include <algorithm>
#include <filesystem>

#include "base/fail.h"
#include "load/options.h"
#include "load/sizing.h"

namespace forerun {
namespace {

struct Footprint {
  double device = 0;
  double host = 0;
};

Footprint footprint_of(std::span<const WeightSizes> weights, const HostLayers& layers) {
  Footprint bytes;
  double staging = 0;
  for (const WeightSizes& weight : weights) {
    const Placement placement = weight.placement(layers);
    if (placement == Placement::kHost) staging = std::max(staging, weight.staging);
    (placement == Placement::kHost ? bytes.host : bytes.device) +=
        placement == Placement::kDevice ? weight.device : weight.host;
  }
  bytes.device += staging;
  return bytes;
}

// Drops the layers at the end of each range that have no such weights.
HostLayers tightened(std::span<const WeightSizes> weights, const HostLayers& layers) {
  HostLayers tight{.moves_freely = true};
  for (const WeightSizes& weight : weights) {
    if (weight.kind == WeightKind::kExperts && weight.staging == 0) tight.moves_freely = false;
    if (weight.placement(layers) != Placement::kHost) continue;
    int& count = weight.kind == WeightKind::kExperts ? tight.experts : tight.whole;
    count = std::max(count, weight.layer + 1);
    tight.streams |= weight.staging > 0;
  }
  return tight;
}

// The placements that fit the GPU, from the best to the worst. Experts leave it to make room for a long
// context, which costs little speed. Other weights leave only for a short one.
std::vector<HostLayers> fitting_gpu(std::span<const WeightSizes> weights, const WeightRoom& room,
                                    std::optional<int> experts, std::optional<int> whole) {
  std::vector<HostLayers> fitting;
  const auto consider = [&](int own_experts, int own_whole, double bytes) {
    const HostLayers layers = tightened(weights, {experts.value_or(own_experts), whole.value_or(own_whole)});
    // A whole layer takes its experts along, which a fixed number of those may forbid.
    if (!whole && layers.experts > experts.value_or(layers.experts)) return;
    if (footprint_of(weights, layers).device <= (layers.empty() ? room.all_on_gpu : bytes))
      fitting.push_back(layers);
  };
  const int count = std::ranges::max(weights, {}, &WeightSizes::layer).layer + 1;
  for (int i = 0; i <= count; ++i) consider(i, 0, room.with_ample_kv);
  for (int i = 0; i <= count; ++i) consider(count, i, room.with_least_kv);
  for (int i = 0; i <= count; ++i) consider(i, 0, room.with_least_kv);  // for a host with little memory
  return fitting;
}

std::string pinning_flags(const HostLayers& layers) {
  return (layers.experts > 0 ? fmt::format("--cpu-experts {} ", layers.experts) : "") +
         fmt::format("--cpu-layers {}", layers.whole);
}

// Replicated weights must have the same arithmetic on all ranks, and one pair of flags must fix all stages.
HostLayers agreed_by_ranks(const Model& model, std::span<const WeightSizes> weights, const HostLayers& own) {
  HostLayers layers{-model.min_over_ranks(-own.experts), -model.min_over_ranks(-own.whole)};
  const HostLayers here = tightened(weights, layers);
  layers.streams = model.on_any_rank(here.streams);
  layers.moves_freely = !model.on_any_rank(!here.moves_freely);
  return layers;
}

double expert_cache_bytes(std::span<const WeightSizes> weights, const EngineOptions& options) {
  double cacheable = 0;
  for (const WeightSizes& weight : weights)
    cacheable += weight.kind == WeightKind::kExperts && weight.staging > 0 ? weight.host : 0;
  return std::min(options.expert_cache_gib.value_or(0) * kGib, cacheable);
}

// The drafter is loaded later, so this is an estimate: its files, or twice a layer for an MTP layer and a
// head.
double drafter_bytes(const Model& model, std::span<const WeightSizes> weights, const EngineOptions& options) {
  namespace fs = std::filesystem;
  double bytes = 0;
  if (model.options().original != nullptr || !model.is_last_stage() || !loads_drafter(options)) return bytes;
  if (names_drafter_files(options.draft)) {
    std::error_code no_folder;
    if (fs::is_regular_file(options.draft)) return static_cast<double>(fs::file_size(options.draft));
    for (const fs::directory_entry& entry : fs::directory_iterator(options.draft, no_folder))
      bytes += entry.is_regular_file() ? static_cast<double>(entry.file_size()) : 0;
  } else if (options.draft == "mtp" || (options.draft == "auto" && model.info().announces_mtp)) {
    const int last = std::ranges::max(weights, {}, &WeightSizes::layer).layer;
    for (const WeightSizes& weight : weights) bytes += weight.layer == last ? 2 * weight.device : 0;
  }
  return bytes;
}

}  // namespace

// Once any experts are in host memory, the others take the CPU's arithmetic if they can. Where an expert runs
// then changes no bit.
Placement WeightSizes::placement(const HostLayers& layers) const {
  if (kind == WeightKind::kFixed || layer < 0) return Placement::kDevice;
  if (layer < layers.whole || (kind == WeightKind::kExperts && layer < layers.experts))
    return Placement::kHost;
  return kind == WeightKind::kExperts && staging > 0 && !layers.empty() ? Placement::kDeviceAsHost
                                                                        : Placement::kDevice;
}

HostLayers choose_host_layers(std::span<const WeightSizes> weights, const WeightRoom& room,
                              std::optional<int> experts, std::optional<int> whole) {
  const auto host_bytes = [&](const HostLayers& layers) { return footprint_of(weights, layers).host; };
  const auto fits_host = [&](const HostLayers& layers) { return host_bytes(layers) <= room.host; };
  const std::vector<HostLayers> allowed = fitting_gpu(weights, room, experts, whole);
  if (const auto best = std::ranges::find_if(allowed, fits_host); best != allowed.end()) return *best;

  const double all = footprint_of(weights, {}).device;
  const std::vector<HostLayers> others = fitting_gpu(weights, room, {}, {});
  if (const auto best = std::ranges::find_if(others, fits_host); best != others.end()) {
    fail("not enough memory on the {} for that placement of the weights' {}; {} would fit",
         allowed.empty() ? "GPU" : "host", format_bytes(all), OptionText(pinning_flags(*best)));
  }
  if (others.empty()) {
    fail(
        "not enough memory: even with every layer in host memory, the GPU lacks {} for the embedding, "
        "the head and the KV cache; free some, lower --max-model-len or --max-batch, or use --device cpu",
        format_bytes(footprint_of(weights, {INT32_MAX, INT32_MAX}).device - room.with_least_kv));
  }
  const double lacking = host_bytes(std::ranges::min(others, {}, host_bytes)) - room.host;
  fail(
      "not enough memory: the weights take {}, and the GPU and the host together have room for {}; "
      "use a file of at most that size, or --quant int4 if this one is not quantised",
      format_bytes(all), format_bytes(all - lacking));
}

HostLayers place_weights(const Model& model, std::span<PendingWeight> weights, const EngineOptions& options) {
  Backend& backend = model.backend();
  const HostWeights* host = backend.host_weights();
  if (host == nullptr || !(backend.traits().has_own_memory || options.cpu_experts || options.cpu_layers))
    return {};
  std::vector<WeightSizes> sizes;
  for (const auto& [handle, source, kind, layer] : weights) {
    sizes.push_back(
        {kind, layer - model.stack().options().first_layer, static_cast<double>(backend.packed_bytes(source)),
         static_cast<double>(host->packed_bytes(source)), static_cast<double>(host->staging_bytes(source))});
  }
  constexpr double kScratchBytes = 5e8;  // for the matmuls' scratch and the CUDA graphs
  constexpr double kHostShare = 0.95;
  const double drafter = drafter_bytes(model, sizes, options);
  const double named_drafter = options.draft == "auto" ? 0 : drafter;  // `auto` can do without one
  const auto [least, ample] = room_for_weights(model, options, true);
  const WeightRoom room{room_for_weights(model, options, false).with_least_kv - named_drafter,
                        least - kScratchBytes - named_drafter,
                        ample - kScratchBytes - drafter - expert_cache_bytes(sizes, options),
                        kHostShare * static_cast<double>(free_host_memory()) / model.options().host_ranks};
  const HostLayers layers =
      agreed_by_ranks(model, sizes, choose_host_layers(sizes, room, options.cpu_experts, options.cpu_layers));
  for (std::size_t i = 0; i < sizes.size(); ++i) weights[i].source.placement = sizes[i].placement(layers);
  return layers;
}

std::string describe_placement(const Model& model) {
  const HostLayers& layers = model.host_layers();
  std::string what = layers.whole > 0 ? fmt::format("the matmuls of {}", layers.whole) : "";
  if (layers.experts > layers.whole)
    what += fmt::format("{}the experts of {}", what.empty() ? "" : " and ", layers.experts);
  const std::string bytes = format_bytes(static_cast<double>(model.stack().bytes().host));
  what += model.stages() > 1 ? fmt::format(" layers of each stage ({} of this one)", bytes)
                             : fmt::format(" of {} layers ({})", model.info().num_layers, bytes);
  std::string text =
      fmt::format("{} are in host memory and run on the CPU, as with {}", what, pinning_flags(layers));
  if (!layers.streams)
    return text + "; prompts are slow, since only integer formats without a LoRA are streamed to the GPU";
  if (!model.backend().host_weights()->is_pinned())
    return text + "; prompts are slower, since the driver refused to pin that memory";
  return text;
}

std::string placement_arithmetic(const Model& model) {
  const HostLayers& layers = model.host_layers();
  if (layers.empty()) return "";
  const bool matters = !layers.moves_freely || layers.whole > 0;
  return model.backend().host_weights()->arithmetic() + (matters ? pinning_flags(layers) : "");
}

}  // namespace forerun
