#include "load/sizing.h"

#include <algorithm>

#include "base/fail.h"
#include "layers/moe.h"
#include "load/options.h"
#include "runtime/model_runner.h"

namespace forerun {
namespace {

constexpr double kMemoryShare = 0.9;    // of the free memory; the rest is for CUDA graphs and other programs
constexpr double kHostIdleBytes = 2e9;  // on a CPU, the most that unused prefix-cache entries may take
constexpr int kFunctionDrafts = 7;      // for a draft function, which gives no probabilities to size trees by

// With weights in host memory, each row costs the CPU time, so batches are small. Each prefill chunk streams
// the weights once, so chunks are large.
constexpr int kSmallBatch = 32;
constexpr int kHostLayersChunk = 6 * kLargeChunkStep;
constexpr int kAmpleContext = 32768;  // the KV cache takes this much before experts or their cache do
constexpr int kLeastContext = 4096;   // and this much before any other weight does

// The rows of all draft trees in a round. The limit bounds the memory for logits and for recurrent layers'
// inputs, but allows one draft for each request.
int most_tree_rows(const Model& model, int batch, bool has_host_layers) {
  return std::max(model.info().recurrent_layers > 0 || has_host_layers ? 256 : 1024,
                  2 * ceil_div(batch, model.stages()));
}
int most_tree_rows(const Model& model, int batch) {
  return most_tree_rows(model, batch, !model.host_layers().empty());
}

CostHints cost_hints(const Model& model) {
  constexpr int kCheapRowsOnCpu = 8;
  const ModelInfo& info = model.info();
  const BackendTraits& traits = model.backend().traits();
  const HostLayers& host = model.host_layers();
  const double step = model.step_cost();
  double expert = 0;
  for (const Moe* moe : model.stack().moe_layers())
    expert += static_cast<double>(moe->expert_bytes()) * (moe->is_on_host() ? kHostSlowdown : 1);
  const double keys = info.lasting_token_bytes() / step;
  return {
      traits.runs_ahead(),
      host.whole > 0 ? kCheapRowsOnCpu : traits.cheap_rows,
      keys,
      info.attention.empty() ? 0 : keys * info.attention[0].heads.group(),
      info.experts,
      info.top_k,
      host.empty() ? 2.0 * static_cast<double>(info.expert_parameters) / info.step_bytes() : expert / step,
      host.experts > 0 && host.whole == 0};
}

DraftBudget choose_budget(const Model& model, const DraftModel* neural, const EngineOptions& options,
                          int batch) {
  if (options.draft == "none") return {};
  if (const int nodes = options.draft_tokens.value_or(kFunctionDrafts) + 1; options.draft_function)
    return {nodes, most_tree_rows(model, batch), nodes};
  DraftBudget budget{kMaxNodes, most_tree_rows(model, batch),
                     options.draft_tokens.value_or(kMaxNodes - 1) + 1};
  if (neural != nullptr) budget.drafter = neural->profile();
  // Only static trees exceed usual_nodes, and they need a neural drafter.
  if (neural == nullptr) budget.max_nodes = budget.usual_nodes;
  if (options.draft_tokens) return budget;
  budget.hints = cost_hints(model);
  return budget;
}

// What the earlier pipeline stages must pass on for the last one's drafter.
Taps taps_of(const Model& model, const DraftModel* neural, const Limits& limits) {
  const AuxHiddenStates aux =
      neural != nullptr ? neural->start(Arena::counting(), sizes_of(limits), false)->aux_hidden_states()
                        : AuxHiddenStates();
  Taps taps{aux.layers, model.from_last_stage(aux.features.cols), model.on_any_rank(aux.keeps_streams)};
  taps.layers.resize(model.from_last_stage(aux.layers.size()));
  for (int& layer : taps.layers) layer = model.from_last_stage(layer);
  return taps;
}

// The bytes for the KV cache and the activations. As in vLLM, --gpu-memory-utilization is a share of the
// device's whole memory, and the weights count against it.
double memory_budget(const Model& model, const DraftModel* neural, const EngineOptions& options,
                     const Notify& notify) {
  constexpr double kMostShare = 0.98;  // of the free memory: CUDA graphs need the rest
  const auto free = static_cast<double>(model.free_memory());
  if (!options.memory_share) return kMemoryShare * free;
  const double allowed = *options.memory_share * static_cast<double>(model.total_memory());
  const auto weights = static_cast<double>(model.bytes() + (neural != nullptr ? neural->bytes() : 0) +
                                           model.backend().matmul_scratch_bytes());
  const double left = model.min_over_ranks(allowed - weights);
  if (left <= 0)
    fail("--gpu-memory-utilization {} allows {}, and the weights alone take {}; raise it",
         *options.memory_share, format_bytes(allowed), format_bytes(allowed - left));
  if (left > free)
    notify(fmt::format("--gpu-memory-utilization {} leaves {} beside the weights, but only {} is free",
                       *options.memory_share, format_bytes(left), format_bytes(free)));
  return std::min(left, kMostShare * free);
}

// The back end's default batch, unless recurrent state and sliding windows would leave too little memory for
// the KV cache.
int choose_batch(const Model& model, Limits limits, double free) {
  const LayerStats& shard = model.stack().stats();
  double window_bytes = 0;
  for (const AttentionStats& layer : shard.attention)
    window_bytes += layer.kv.expires && layer.owns_kv ? layer.token_bytes() + layer.compressor_bytes : 0;
  // Sliding-window layers never take more blocks than full ones, so with ample memory they set no limit.
  if (limits.max_length * std::max(shard.token_bytes(), window_bytes) < free / 2) window_bytes = 0;
  limits.blocks = kMaxCacheTokens / limits.block_tokens();
  limits.drafts.max_nodes = kMaxNodes;
  const auto bytes = [&] {
    return limits.max_batch * shard.state_bytes +
           limits.window_blocks(shard.expiring_window()) * window_bytes * limits.block_tokens();
  };
  while (limits.max_batch > 1 && bytes() > free / 3) limits.max_batch = limits.max_batch * 3 / 4;
  return limits.max_batch;
}

int choose_snapshots(const Model& model, const Limits& limits, double free) {
  const double state = model.stack().stats().state_bytes;
  if (model.info().recurrent_layers == 0) return 0;
  const double room =
      model.backend().traits().host_visible_memory ? std::min(free / 8, kHostIdleBytes) : free / 8;
  return static_cast<int>(std::min(room / state, 1.0 * kMaxSnapshotPoints * std::max(limits.max_batch, 16)));
}

// A larger chunk than the usual one needs memory for activations and sliding windows. It may take a tenth,
// but none that `tokens` of KV cache need.
int choose_chunk(const Model& model, const DraftModel* neural, Limits limits, int tokens, double free) {
  const auto bytes = [&](int chunk) {
    limits.prefill_chunk = chunk;
    limits.blocks = kMaxCacheTokens / limits.block_tokens();
    const int blocks = std::max(limits.window_blocks(model.info().expiring_window()),
                                ceil_div(tokens, limits.block_tokens()) + 1);
    return round_bytes(model, neural, limits, std::min(blocks, limits.blocks));
  };
  const double allowed = std::min(bytes(limits.usual_chunk) + free / 10, free);
  const double useful = 1.0 * limits.max_batch * limits.max_length + kLargeChunkStep;
  for (int chunk = largest_chunk(model); chunk > limits.usual_chunk; chunk -= kLargeChunkStep) {
    if (chunk < useful && bytes(chunk) <= allowed) return chunk;
  }
  return limits.usual_chunk;
}

ImageLimits image_limits(const Model& model, int max_length) {
  constexpr int kCachedRows = 16384;
  if (model.tower() == nullptr) return {};
  const TowerConfig& tower = model.tower()->config();
  const int tile_rows = std::min(tower.max_rows, max_length);
  return {tile_rows, std::max(tile_rows, kCachedRows), tower.input.is_bidirectional,
          model.backend().traits().prefill_chunk};
}

Limits usual_limits(const Model& model, const EngineOptions& options, bool has_host_layers) {
  const BackendTraits& traits = model.backend().traits();
  // With a sharded KV cache, every slot takes spare cells for a tree.
  const bool has_small_batch = has_host_layers || model.rank_layout().dcp > 1;
  Limits limits{.max_batch = options.max_batch.value_or(model.stages() *
                                                        (has_small_batch ? kSmallBatch : traits.max_batch)),
                .max_length = options.max_model_len.value_or(model.info().max_length),
                .prefill_chunk = options.prefill_chunk.value_or(has_host_layers ? kHostLayersChunk
                                                                                : traits.prefill_chunk)};
  limits.images = image_limits(model, limits.max_length);
  limits.stages = model.stages();
  limits.kv_shards = model.rank_layout().dcp;
  return limits;
}

// The KV cache's part of the `fitting` blocks' memory. The GPU's cache of experts gets the rest.
int blocks_beside_expert_cache(const Model& model, const Limits& limits, const EngineOptions& options,
                               double fitting, double block_bytes) {
  const auto all_experts = static_cast<double>(model.stack().bytes().host);
  const double beside_all = fitting - all_experts / block_bytes;
  if (!options.expert_cache_gib) {
    const double ample = 1.0 * kAmpleContext / limits.block_tokens();
    const double longer = std::min<double>(limits.blocks_per_sequence(), fitting / 2);
    return static_cast<int>(std::max({ample, longer, beside_all}));
  }
  const double blocks = std::max(fitting - *options.expert_cache_gib * kGib / block_bytes, beside_all);
  const double least =
      std::min(fitting, 1.0 * options.max_model_len.value_or(std::min(limits.max_length, kLeastContext)) /
                            limits.block_tokens());
  const double lacking = -model.min_over_ranks(blocks - least) * block_bytes;
  if (lacking > 0) {
    fail("--expert-cache-gib {} leaves the KV cache {} too little; lower it or leave it out",
         *options.expert_cache_gib, format_bytes(lacking));
  }
  return static_cast<int>(blocks);
}

}  // namespace

double round_bytes(const Model& model, const DraftModel* neural, Limits limits, int blocks) {
  limits.blocks = blocks;
  Arena arena = Arena::counting();
  const RoundMemory memory(arena, model, limits, {});
  return static_cast<double>(
      arena.bytes() +
      (neural != nullptr ? neural->start(Arena::counting(), sizes_of(limits), false)->bytes() : 0));
}

KvRooms room_for_weights(const Model& model, const EngineOptions& options, bool has_host_layers) {
  const auto tower = static_cast<double>(model.tower() != nullptr ? model.tower()->bytes() : 0);
  auto free = static_cast<double>(model.free_memory());
  if (options.memory_share) {
    const Model* original = model.options().original;
    free = std::min(free, *options.memory_share * static_cast<double>(model.total_memory()) - tower -
                              static_cast<double>(original != nullptr ? original->bytes() : 0));
  }
  Limits limits = usual_limits(model, options, has_host_layers);
  if (!options.max_batch) limits.max_batch = choose_batch(model, limits, free / 4);
  if (options.prefix_cache && has_host_layers) limits.snapshots = choose_snapshots(model, limits, free / 4);
  limits.drafts = {kMaxNodes, most_tree_rows(model, limits.max_batch, has_host_layers), kMaxNodes};
  const auto bytes = [&](int tokens) {
    return round_bytes(model, nullptr, limits, ceil_div(tokens, limits.block_tokens()) + 1) /
           (options.memory_share ? 1 : kMemoryShare);
  };
  if (options.kv_cache_tokens || options.max_model_len) {
    const double asked = bytes(options.kv_cache_tokens.value_or(limits.max_length));
    return {free - asked, free - asked};
  }
  const double least = bytes(std::min(limits.max_length, kLeastContext));
  return {free - least, free - std::min(bytes(std::min(limits.max_length, kAmpleContext)), least + free / 4)};
}

int largest_chunk(const Model& model) {
  const BackendTraits& traits = model.backend().traits();
  const ModelInfo& info = model.info();
  // With several ranks, the buffers of the collectives would grow too.
  if (traits.large_chunk == 0 || model.ranks() != nullptr || model.stages() > 1) return traits.prefill_chunk;
  // Twice as large if an expert would get fewer than about 512 rows.
  return traits.large_chunk * (info.experts * 512 > traits.large_chunk * info.top_k ? 2 : 1);
}

std::string describe_memory(const Model& model, const DraftModel* neural, const Limits& limits) {
  const auto fixed = [&](const DraftModel* with) { return round_bytes(model, with, limits, 0); };
  const auto cache = [&](const DraftModel* with) {
    return round_bytes(model, with, limits, limits.blocks) - fixed(with);
  };
  std::string text = fmt::format(
      "memory, for {} requests and {} tokens of KV:\n  model: weights {}, KV {}, activations {}\n",
      limits.max_batch, limits.blocks * limits.block_tokens(),
      format_bytes(static_cast<double>(model.bytes())), format_bytes(cache(nullptr)),
      format_bytes(fixed(nullptr) + static_cast<double>(model.backend().matmul_scratch_bytes())));
  if (const double state = model.stack().stats().state_bytes; state > 0) {
    text +=
        fmt::format("    of those, {} for the recurrent state of each request and of each of {} snapshots\n",
                    format_bytes(state), limits.snapshots);
  }
  if (const auto host = static_cast<double>(model.stack().bytes().host); host > 0) {
    text += fmt::format("    beside those, {} of weights in host memory, of which the GPU caches {}\n",
                        format_bytes(host),
                        format_bytes(std::min(static_cast<double>(limits.expert_cache_bytes), host)));
  }
  if (neural == nullptr) return text;
  return text + fmt::format("  drafter: weights {}, KV {}, activations {}\n",
                            format_bytes(static_cast<double>(neural->bytes())),
                            format_bytes(cache(neural) - cache(nullptr)),
                            format_bytes(fixed(neural) - fixed(nullptr)));
}

Limits choose_limits(const Model& model, const DraftModel* neural, const EngineOptions& options,
                     const Notify& notify) {
  const BackendTraits& traits = model.backend().traits();
  const int model_length = model.info().max_length;
  const HostLayers& host = model.host_layers();
  check_max_model_len(options, model_length);
  Limits limits = usual_limits(model, options, !host.empty());
  if (!options.prefill_chunk) limits.chunk_hints = model.from_last_stage(cost_hints(model));

  const double free = memory_budget(model, neural, options, notify);
  if (!options.max_batch) limits.max_batch = model.min_over_ranks(choose_batch(model, limits, free));
  if (options.prefix_cache) limits.snapshots = model.min_over_ranks(choose_snapshots(model, limits, free));
  limits.drafts = model.from_last_stage(choose_budget(model, neural, options, limits.max_batch));
  if (model.stages() > 1) limits.taps = taps_of(model, neural, limits);
  // Memory is counted for the largest draft budget, so that --draft-tokens does not change the context limit.
  Limits widest = limits;
  widest.drafts = {kMaxNodes, most_tree_rows(model, limits.max_batch), kMaxNodes, limits.drafts.drafter};
  if (!options.prefill_chunk)
    limits.prefill_chunk = widest.prefill_chunk =
        choose_chunk(model, neural, widest, options.kv_cache_tokens.value_or(limits.max_length), free);
  if (host.streams) limits.usual_chunk = limits.prefill_chunk;
  const double fixed = round_bytes(model, neural, widest, 0);
  const double block_bytes = round_bytes(model, neural, widest, 1) - fixed;
  // Blocks beyond the first `whole` are cheaper: they hold no KV of the sliding-window layers.
  widest.blocks = kMaxCacheTokens / limits.block_tokens();
  const int whole = widest.window_blocks(model.info().expiring_window());
  const double left = free - round_bytes(model, neural, widest, whole);
  const double later_bytes = round_bytes(model, neural, widest, whole + 1) - (free - left);
  const double fitting = model.min_over_ranks(
      std::min<double>(whole + left / (left < 0 ? block_bytes : later_bytes), widest.blocks));
  const int asked = options.kv_cache_tokens.value_or(options.max_model_len.value_or(limits.block_tokens()));
  const int needed = ceil_div(asked, limits.block_tokens());
  if (fitting < needed) {
    fail(
        "not enough memory: {} tokens of KV cache take {} and a batch of {} takes {}, but only {} is free "
        "beside the weights; {}, or lower {} or --max-batch{}",
        asked, format_bytes(round_bytes(model, neural, widest, needed) - fixed), limits.max_batch,
        format_bytes(fixed), format_bytes(free),
        OptionText(options.memory_share ? "raise --gpu-memory-utilization" : "free some"),
        OptionText(options.kv_cache_tokens ? "--kv-cache-tokens" : "--max-model-len"),
        OptionText(model.tower() != nullptr ? " or --image-max-tokens, or add --language-model-only" : ""));
  }
  const double useful = static_cast<double>(limits.max_batch) * limits.blocks_per_sequence();
  limits.blocks = options.kv_cache_tokens ? needed : static_cast<int>(std::min(fitting, useful));
  const bool caches_experts = host.streams && host.experts > 0;
  if (caches_experts && !options.kv_cache_tokens)
    limits.blocks =
        std::clamp(blocks_beside_expert_cache(model, limits, options, fitting, std::max(later_bytes, 1.0)),
                   std::min(needed, limits.blocks), limits.blocks);
  limits.blocks = model.min_over_ranks(limits.blocks);
  if (caches_experts) {
    limits.expert_cache_bytes =
        static_cast<std::size_t>(std::clamp(free - round_bytes(model, neural, widest, limits.blocks), 0.0,
                                            options.expert_cache_gib.value_or(INFINITY) * kGib));
  }

  if (const int capacity = limits.blocks * limits.block_tokens(); capacity < limits.max_length) {
    if (options.max_model_len)
      fail("--kv-cache-tokens is {}, but must be at least --max-model-len, {}", asked, limits.max_length);
    notify(fmt::format("the KV cache holds {} tokens, so requests may have that many and not the model's {}",
                       capacity, model_length));
    limits.max_length = capacity;
  }
  // Host memory is committed only when touched, so a cap on the prefix cache leaves some for other programs.
  const double idle = !traits.host_visible_memory
                          ? limits.blocks
                          : std::max(kHostIdleBytes / later_bytes, 1.0 * limits.blocks_per_sequence());
  if (options.prefix_cache) limits.idle_blocks = static_cast<int>(std::min<double>(idle, limits.blocks));
  return limits;
}

}  // namespace forerun
