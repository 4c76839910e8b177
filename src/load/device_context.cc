#include "load/device_context.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "base/fail.h"
#include "base/thread_pool.h"
#include "load/options.h"
#include "models/layouts.h"

namespace forerun {
namespace {

std::string flags_of(const RankLayout& layout) {
  std::string flags;
  for (const auto& [flag, size] : {std::pair{"tp", layout.tp},
                                   {"dp", layout.dp},
                                   {"cp", layout.cp},
                                   {"ep", layout.ep},
                                   {"pp", layout.pp},
                                   {"dcp", layout.dcp}}) {
    if (size > 1) flags += fmt::format("{}--{} {}", flags.empty() ? "" : " ", flag, size);
  }
  return flags.empty() ? "none of these flags" : flags;
}

RankLayout checked_layout(const ParallelOptions& options, const DecoderSpec& spec) {
  RankLayout layout{.tp = options.tensor,
                    .dp = options.data,
                    .cp = options.context,
                    .pp = options.pipeline,
                    .dcp = options.decode_context};
  const bool spreads = options.spreads_experts || (layout.dp > 1 && spec.info().moe_layers > 0);
  layout.ep = options.experts.value_or(spreads ? layout.ranks() : 1);
  const int size = launched().size;
  std::optional<std::string> fault = find_layout_error(layout, spec);
  if (!fault && size == 0)
    fail("the flags for ranks need a launcher; put `mpirun -n {}` before the command", layout.all_ranks());
  if (!fault && size != layout.all_ranks())
    fault =
        fmt::format("{} takes {} ranks, but there are {} ranks", flags_of(layout), layout.all_ranks(), size);
  if (!fault) return layout;
  const int ranks = size > 0 ? size : layout.all_ranks();
  const std::optional<RankLayout> other = suggest_layout(ranks, spec);
  fail("{}; {}", OptionText(*fault),
       OptionText(other ? fmt::format("for {} ranks, use {}", ranks, flags_of(*other)) : "use fewer ranks"));
}

}  // namespace

std::unique_ptr<Backend> choose_backend(const EngineOptions& options, const Notify& notify, int gpu) {
  const int threads = options.threads.value_or(usable_cores());
  if (options.device == "cuda") return make_cuda_backend(threads, gpu);
  if (options.device == "auto") {
    const std::optional<GpuProblem> problem = find_gpu_problem();
    if (!problem) return make_cuda_backend(threads, gpu);
    if (problem->gpu_present) notify(fmt::format("running on the CPU, since {}", problem->reason));
  }
  return make_cpu_backend(threads);
}

bool wants_ranks(const ParallelOptions& options) {
  return options.tensor > 1 || options.data > 1 || options.context > 1 || options.experts > 1 ||
         options.pipeline > 1 || options.decode_context > 1 || options.exchange != "auto" ||
         (options.spreads_experts && launched().size > 1);
}

std::optional<Exchange> exchange_named(const std::string& name) {
  const auto* found = std::ranges::find(kExchangeNames, name);
  if (found != kExchangeNames.end()) return static_cast<Exchange>(found - kExchangeNames.begin());
  if (name != "auto")
    fail("--expert-exchange is \"{}\", but must be auto or one of {}", name, fmt::join(kExchangeNames, ", "));
  return std::nullopt;
}

DeviceContext open_device(const EngineOptions& options, const std::function<DecoderSpec()>& spec,
                          const Notify& notify) {
  if (!wants_ranks(options.parallel)) {
    if (launched().size > 1)
      notify("without a flag such as --tp, each rank runs the whole command by itself");
    return {choose_backend(options, notify), nullptr};
  }
  const std::optional<Exchange> forced = exchange_named(options.parallel.exchange);
  const DecoderSpec shape = spec();
  const RankLayout layout = checked_layout(options.parallel, shape);
  std::unique_ptr<Peers> world = join_launch();
  const std::unique_ptr<Peers> host = world->on_this_host();
  EngineOptions own = options;
  // mpirun may bind each rank to its own cores, or let all ranks share the host's.
  const int share = std::max(static_cast<int>(std::thread::hardware_concurrency()) / host->size(), 1);
  own.threads = options.threads.value_or(std::min(usable_cores(), share));
  DeviceContext device{choose_backend(own, notify, host->rank()), nullptr};
  const BackendTraits& traits = device.backend->traits();
  // The ranks agree on a drafter while they load, in steps that depend on its kind.
  require_same(*world, fmt::format("{} --draft {} on {} with {}", flags_of(layout),
                                   names_drafter_files(options.draft) ? "PATH" : options.draft, traits.name,
                                   traits.arithmetic));
  const auto sharers = static_cast<int>(std::ranges::count(host->gather(traits.memory_id), traits.memory_id));
  if (!traits.host_visible_memory && sharers > 1)
    notify(fmt::format(
        "{} ranks share a GPU, so their rows pass through the host, which is slow; give each its own",
        sharers));
  if (traits.host_visible_memory && !options.threads && own.threads < share / 2)
    notify(fmt::format("each rank is bound to {} of the host's cores; give mpirun --bind-to none",
                       *own.threads));
  device.host_ranks = host->size();
  if (layout.pp > 1) {
    std::unique_ptr<Peers> stage = world->split(world->rank() / layout.ranks());
    device.pipeline =
        std::make_unique<Pipeline>(*device.backend, std::exchange(world, std::move(stage)), layout, sharers);
    if (layout.ranks() == 1 && !forced) return device;  // its layers then run exactly as without ranks
  }
  const bool is_one_host = world->on_this_host()->size() == world->size();
  device.ranks = std::make_unique<Ranks>(*device.backend, std::move(world), layout, sharers, is_one_host);
  device.ranks->forced = forced;
  check_exchange(*device.ranks, shape.info(), forced);
  return device;
}

void check_exchange(const Ranks& ranks, const LayerStats& model, std::optional<Exchange> exchange) {
  if (!exchange) return;
  if (model.moe_layers == 0) fail("the model has no experts; leave --expert-exchange out");
  if (exchange != Exchange::kAllGather && ranks.layout().expert_split() > 1)
    fail("experts that are split over ranks allow only the all-gather exchange; use that, or --ep {}",
         ranks.layout().ranks());
  if (exchange == Exchange::kFused && !ranks.has_fused())
    fail("the fused exchange needs CPUs on one host; use low-latency, or leave --expert-exchange out");
}

bool work_as_follower(const EngineOptions& options, const std::function<void(const EngineOptions&)>& work) {
  if (!wants_ranks(options.parallel) || launched().rank == 0) return false;
  EngineOptions quiet = options;
  quiet.on_notice = nullptr;
  quiet.on_download = nullptr;
  try {
    work(quiet);
  } catch (const std::exception& error) {
    // If rank 0 has the same error, let it report it and end the job, so that it is printed once.
    std::this_thread::sleep_for(std::chrono::seconds(5));
    fail("rank {}: {}", launched().rank, OptionText::of(error));
  }
  return true;
}

}  // namespace forerun
