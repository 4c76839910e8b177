#include "inspect/inspect.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "engine/drafters.h"
#include "engine/loading.h"
#include "engine/sizing.h"
#include "inspect/probe.h"

namespace forerun {
namespace {

constexpr double kPoorFirstDraft = 0.25;  // working drafters have about 0.6 and more
constexpr double kClearGain = 1.08;       // beyond the probe's noise

std::string describe(const ModelConfig& config) {
  const auto sliding =
      std::ranges::count_if(config.layers, [](const LayerConfig& layer) { return layer.window > 0; });
  return fmt::format("{} layers ({} sliding), width {}, {} heads of {} on {} KV heads, RoPE base {}",
                     config.layers.size(), sliding, config.hidden, config.heads.queries, config.heads.width,
                     config.heads.kv, config.ropes[0].base);
}

std::string describe(const EagleModel& drafter) {
  const EagleConfig& config = drafter.config();
  std::string text = fmt::format("  {}; {} draft tokens\n  reads the model's streams after {} layers\n",
                                 describe(config.shape), drafter.tokens().size, fmt::join(config.taps, ", "));
  return text + fmt::format("  fc_norm {}, norm_before_fc {}, norm_before_residual {}, norm_output {}\n",
                            config.norm_each_tap, config.norm_all_taps, config.norm_before_residual,
                            config.norm_output);
}

std::string describe_memory(const Model& model, const EagleModel* trained, const Limits& limits) {
  const auto fixed = [&](const EagleModel* with) { return round_bytes(model, with, limits, 0); };
  const auto cache = [&](const EagleModel* with) {
    return round_bytes(model, with, limits, limits.blocks) - fixed(with);
  };
  std::string text = fmt::format(
      "memory, for {} requests and {} tokens of KV:\n  model: weights {}, KV {}, activations {}\n",
      limits.max_batch, limits.blocks * kBlockTokens, format_bytes(static_cast<double>(model.bytes())),
      format_bytes(cache(nullptr)), format_bytes(fixed(nullptr)));
  if (trained == nullptr) return text;
  return text + fmt::format("  drafter: weights {}, KV {}, activations {}\n",
                            format_bytes(static_cast<double>(trained->bytes())),
                            format_bytes(cache(trained) - cache(nullptr)),
                            format_bytes(fixed(trained) - fixed(nullptr)));
}

// Each with the change to config.json that gives it.
std::vector<std::pair<std::string, EagleConfig>> other_wirings(const EagleConfig& config,
                                                               const ModelConfig& target) {
  std::vector<std::pair<std::string, EagleConfig>> others;
  for (const int shift : {-1, 1}) {
    EagleConfig shifted = config;
    for (int& tap : shifted.taps) tap += shift;
    if (!config.fuses_taps || std::ranges::min(shifted.taps) < 0 ||
        std::ranges::max(shifted.taps) > std::ssize(target.layers))
      continue;
    others.emplace_back(fmt::format("the streams after {} layers (add {} to its layer ids)",
                                    fmt::join(shifted.taps, ", "), shift),
                        shifted);
  }
  for (const double base : std::set{10'000.0, target.ropes[0].base}) {
    if (base == config.shape.ropes[0].base) continue;
    EagleConfig& turned =
        others.emplace_back(fmt::format("RoPE base {} (set rope_theta)", base), config).second;
    for (Rope& rope : turned.shape.ropes) rope = plain_rope(base, config.shape.heads.width);
  }
  if (config.version == 3) {
    others.emplace_back(fmt::format("norm_before_residual {}", !config.norm_before_residual), config)
        .second.norm_before_residual ^= true;
    others.emplace_back(fmt::format("norm_output {}", !config.norm_output), config).second.norm_output ^=
        true;
  }
  return others;
}

}  // namespace

std::string inspect(const EngineOptions& options) {
  check_options(options);
  std::string notes;
  const Notify notify = [&](const std::string& message) { notes += "note: " + message + '\n'; };
  const std::unique_ptr<Backend> backend = choose_backend(options, notify);
  const ModelFolder folder = open_model_folder(options, true);
  const ModelText text(folder.path, folder.config.vocabulary, notify);
  const std::unique_ptr<Tensors> tensors = open_stored_tensors(folder.path, Role::kTarget, notify);
  const Model model(*backend, folder.config, *tensors, notify);
  const std::optional<DrafterFolder> found = find_trained_drafter(options, model, *tensors, notify);
  const std::unique_ptr<EagleModel> trained = found ? found->load(model, *tensors, found->config) : nullptr;

  std::string report = fmt::format(
      "device: {}\nmodel: {}\n  {}\n  {} tokens, context {}, end tokens {}, {} chat template\n",
      backend->traits().detail, folder.path.string(), describe(model.config()), model.config().vocabulary,
      model.config().max_length, text.eos_tokens(), text.has_chat_template() ? "a" : "no");
  const std::string memory =
      describe_memory(model, trained.get(), choose_limits(model, trained.get(), options, notify));
  if (options.draft == "none") return report + "drafter: none\n" + notes + memory;
  report += fmt::format("drafter: {}{}\n", drafter_name(trained.get(), false),
                        found ? ", " + found->path.string() : "");
  report += (trained ? describe(*trained) : "") + notes + memory;

  const Acceptance own = probe(model, trained.get(), text);
  report += fmt::format("acceptance at depths 1 to {}: {:.2f}; {:.2f} tokens per round\n",
                        own.by_depth.size(), fmt::join(own.by_depth, ", "), own.tokens_per_round());
  if (!found) return report;
  std::pair<double, std::string> best;
  for (const auto& [change, config] : other_wirings(found->config, model.config())) {
    const double tokens = probe(model, found->load(model, *tensors, config).get(), text).tokens_per_round();
    report += fmt::format("  with {}: {:.2f}\n", change, tokens);
    best = std::max(best, {tokens, change});
  }
  if (best.first > kClearGain * own.tokens_per_round())
    return report + fmt::format("The drafter looks mis-wired. It does better with {}.\n", best.second);
  if (own.by_depth[0] < kPoorFirstDraft)
    return report + "The drafter looks mis-wired, or made for another model. No other setting does better.\n";
  return report + "The drafter looks right.\n";
}

}  // namespace forerun
