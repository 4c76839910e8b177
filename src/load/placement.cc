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
  HostLayers tight;
  for (const WeightSizes& weight : weights) {
    if (weight.placement(layers) != Placement::kHost) continue;
    int& count = weight.kind == WeightKind::kExperts ? tight.experts : tight.whole;
    count = std::max(count, weight.layer + 1);
    tight.streams |= weight.staging > 0;
  }
  return tight;
}

// The least that must be in host memory, if any placement fits the GPU.
std::optional<HostLayers> first_that_fits(std::span<const WeightSizes> weights, const WeightRoom& room,
                                          std::optional<int> experts, std::optional<int> whole) {
  const int count = std::ranges::max(weights, {}, &WeightSizes::layer).layer + 1;
  for (const bool is_ample : {true, false}) {
    for (int step = 0; step <= 2 * count; ++step) {
      // Whole layers follow all experts, so a fixed number of those leaves no choice.
      const HostLayers layers = tightened(
          weights,
          {experts.value_or(step),
           whole.value_or(std::clamp(step - count, 0, experts.value_or(count) < count ? 0 : count))});
      if (footprint_of(weights, layers).device <=
          (is_ample && !layers.empty() ? room.beside_host : room.alone))
        return layers;
    }
  }
  return std::nullopt;
}

std::string flags_of(const HostLayers& layers) {
  if (layers.whole == 0) return fmt::format("--cpu-experts {}", layers.experts);
  return (layers.experts > 0 ? fmt::format("--cpu-experts {} ", layers.experts) : "") +
         fmt::format("--cpu-layers {}", layers.whole);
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
    for (const WeightSizes& weight : weights)
      bytes += weight.layer == model.info().num_layers - 1 ? 2 * weight.device : 0;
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
  const std::optional<HostLayers> layers = first_that_fits(weights, room, experts, whole);
  const auto fits_host = [&](const std::optional<HostLayers>& own) {
    return own && footprint_of(weights, *own).host <= room.host;
  };
  if (layers && fits_host(layers)) return *layers;
  const double all = footprint_of(weights, {}).device;
  const std::optional<HostLayers> other = first_that_fits(weights, room, {}, {});
  if (other && fits_host(other)) {
    fail("not enough memory on the {} for that placement of the weights' {}; {} would fit",
         layers ? "host" : "GPU", format_bytes(all), OptionText(flags_of(*other)));
  }
  if (!other) {
    const Footprint least = footprint_of(weights, {INT32_MAX, INT32_MAX});
    fail(
        "not enough memory: even with every layer in host memory, the GPU lacks {} for the embedding, the "
        "head "
        "and the KV cache; free some, lower --max-model-len or --max-batch, or use --device cpu",
        format_bytes(least.device - room.alone));
  }
  const double most = all - (footprint_of(weights, *other).host - room.host);
  fail(
      "not enough memory: the weights take {}, and the GPU and the host together have room for {}; use a "
      "file of "
      "at most that size, or --quant int4 if this one is not quantised",
      format_bytes(all), format_bytes(most));
}

HostLayers place_weights(const Model& model, std::span<PendingWeight> weights, const EngineOptions& options) {
  Backend& backend = model.backend();
  const HostWeights* host = backend.host_weights();
  if (host == nullptr || !(backend.traits().has_own_memory || options.cpu_experts || options.cpu_layers))
    return {};
  std::vector<WeightSizes> sizes;
  for (const auto& [handle, source, kind, layer] : weights) {
    sizes.push_back({kind, layer, static_cast<double>(backend.packed_bytes(source)),
                     static_cast<double>(host->packed_bytes(source)),
                     static_cast<double>(host->staging_bytes(source))});
  }
  constexpr double kScratchBytes = 5e8;  // for the matmuls' scratch and the CUDA graphs
  constexpr double kHostShare = 0.95;
  const auto room_for = [&](bool has_host_layers) {
    return room_for_weights(model, options, has_host_layers);
  };
  const double reserved =
      kScratchBytes + drafter_bytes(model, sizes, options) + options.expert_cache_gib.value_or(0) * kGib;
  const WeightRoom room{room_for(false), room_for(true) - reserved,
                        kHostShare * static_cast<double>(free_host_memory()) / model.options().host_ranks};
  HostLayers layers = choose_host_layers(sizes, room, options.cpu_experts, options.cpu_layers);
  if (Ranks* ranks = model.ranks())  // replicated weights must have the same arithmetic on all of them
    layers = tightened(sizes, {ranks->max_over_ranks(layers.experts), ranks->max_over_ranks(layers.whole)});
  for (std::size_t i = 0; i < sizes.size(); ++i) weights[i].source.placement = sizes[i].placement(layers);
  return layers;
}

std::string describe_placement(const Model& model) {
  const HostLayers& layers = model.host_layers();
  std::string what = layers.whole > 0 ? fmt::format("the matmuls of {}", layers.whole) : "";
  if (layers.experts > layers.whole)
    what += fmt::format("{}the experts of {}", what.empty() ? "" : " and ", layers.experts);
  return fmt::format("{} of {} layers ({}) are in host memory and run on the CPU, as with {}{}", what,
                     model.info().num_layers, format_bytes(static_cast<double>(model.stack().bytes().host)),
                     flags_of(layers),
                     layers.streams ? ""
                                    : "; prompts are slow, since only integer formats without a LoRA are "
                                      "streamed to the GPU");
}

}  // namespace forerun
