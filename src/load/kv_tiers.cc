#include "load/kv_tiers.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/own_folder.h"
#include "io/gguf/file.h"
#include "io/gguf/names.h"
#include "load/placement.h"
#include "runtime/model_runner.h"

namespace forerun {
namespace {

namespace fs = std::filesystem;

constexpr double kMaxSlots = 1 << 22;  // bounds the scheduler's tables

ByKind<std::size_t> entry_bytes(const Model& model, const DraftModel* neural, const Limits& limits) {
  Arena arena = Arena::counting();
  const std::unique_ptr<Drafter> drafter =
      neural != nullptr ? neural->start(Arena::counting(), sizes_of(limits), false) : nullptr;
  return entry_bytes_of(regions_of(RoundMemory(arena, model, limits, {}), drafter.get()));
}

// The time to restore `bytes`, in tokens of prefill. The rates are estimates for an H100; on a CPU, a copy is
// always cheaper than prefill.
double restore_cost(const Model& model, std::size_t bytes) {
  constexpr double kCopyBytesPerSecond = 25e9;
  constexpr double kPrefillFlops = 500e12;
  constexpr double kLeastTokenSeconds = 5e-6;  // a small model stays far below that rate
  if (!model.backend().traits().has_own_memory) return 0;
  const double flops = 2 * static_cast<double>(model.info().active_parameters()) / model.rank_layout().tp;
  return static_cast<double>(bytes) / kCopyBytesPerSecond /
         std::max(flops / kPrefillFlops, kLeastTokenSeconds);
}

// The files of a model, a drafter or an adapter.
std::set<fs::path> files_at(const fs::path& path) {
  std::set<fs::path> files;
  std::error_code no_folder;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, no_folder)) files.insert(entry.path());
  if (!gguf::is_file(path)) return files;
  for (const std::string& part : gguf::parts_of(path.filename())) files.insert(path.parent_path() / part);
  return files;
}

std::string identify_path(const fs::path& path) {
  std::string identity;
  for (const fs::path& file : files_at(path)) {
    struct stat status{};
    if (stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    identity += fmt::format("\n{} {} {} {}.{} {}.{}", file.filename().string(), status.st_size, status.st_ino,
                            status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec,
                            status.st_ctim.tv_nsec);
  }
  return identity + '\0';
}

}  // namespace

HostTier choose_host_tier(const Model& model, const DraftModel* neural, const EngineOptions& options,
                          const Limits& limits) {
  const bool is_cache = options.kv_host_gib || model.backend().traits().has_own_memory;
  if (!options.prefix_cache || options.kv_host_gib == 0 || (!is_cache && options.kv_dir.empty())) return {};
  const int ranks = model.options().host_ranks;
  const double allowed =
      options.kv_host_gib ? *options.kv_host_gib * kGib : static_cast<double>(free_host_memory()) / 4 / ranks;
  // What a typical conversation leaves: its blocks, the windows at the ends of its last prompt and answer,
  // and its snapshots. Staging needs room for the longest one to be read while another is written.
  const int tokens = is_cache ? std::min(limits.max_length, 8192) : limits.max_length;
  const ByKind<int> usual{
      ceil_div(tokens, limits.block_tokens()),
      2 * ceil_div(std::min(model.info().expiring_window(), tokens), limits.block_tokens()) + 6, 4};
  const ByKind<std::size_t> bytes = entry_bytes(model, neural, limits);
  double conversation = 0;
  for (const EntryKind kind : kEntryKinds) conversation += usual[kind] * static_cast<double>(bytes[kind]);
  double conversations = std::min(allowed / conversation, is_cache ? kMaxSlots / usual[kBlockEntry] : 2.0);
  conversations = model.min_over_ranks(conversations);
  ByKind<bool> is_used{};
  for (const EntryKind kind : kEntryKinds) is_used[kind] = model.on_any_rank(bytes[kind] > 0);

  HostTier tier{.limits = {.is_staging = !is_cache}};
  for (const EntryKind kind : kEntryKinds) {
    // A model may have no full-attention layer, but its blocks still name the prefixes.
    if (!is_used[kind] && kind != kBlockEntry) continue;
    tier.limits.slots[kind] = static_cast<int>(conversations * usual[kind]);
    tier.limits.restore_costs[kind] = restore_cost(model, bytes[kind]);
    tier.bytes += tier.limits.slots[kind] * static_cast<double>(bytes[kind]);
    if (tier.limits.slots[kind] > 0) continue;
    if (!options.kv_host_gib && options.kv_dir.empty()) return {};
    fail("the prefix cache gets {} of host memory, but this model needs at least {}; raise --kv-host-gib",
         format_bytes(allowed), format_bytes(conversation / usual[kind]));
  }
  return tier;
}

std::string identify_files(const EngineOptions& options) {
  if (options.kv_dir.empty()) return "";
  std::string identity = own_build_id();
  if (identity.empty()) fail("--kv-dir needs a build with a build id; link it with --build-id");
  for (const std::string& path : {options.model, options.lora, options.mmproj})
    identity += identify_path(path);
  return identity;
}

std::unique_ptr<KvFolder> open_kv_folder(const LoadedModel& loaded, const EngineOptions& options,
                                         const std::string& files) {
  if (options.kv_dir.empty()) return nullptr;
  const BackendTraits& traits = loaded.model().backend().traits();
  const std::optional<DrafterFolder>& drafter = loaded.drafter_folder();
  // The context length chooses LongRoPE's frequencies. A drafter's KV lies in the same entries as the
  // model's.
  const std::string settings =
      fmt::format("{} {} {} {} {} {} {} {} {} {} {}", traits.name, traits.arithmetic, options.quant,
                  options.kv_cache_dtype, options.max_model_len.value_or(0),
                  options.image_max_tokens.value_or(0), options.draft_quant, options.draft_window.value_or(0),
                  options.mtp_zero_first, loaded.neural() != nullptr ? loaded.neural()->describe() : "",
                  drafter ? identify_path(drafter->path) : "");
  return std::make_unique<KvFolder>(options.kv_dir, files + settings + placement_arithmetic(loaded.model()),
                                    static_cast<std::uint64_t>(options.kv_dir_gib * kGib));
}

}  // namespace forerun
