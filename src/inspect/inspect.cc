#include "inspect/inspect.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "inspect/acceptance.h"
#include "inspect/config_variants.h"
#include "load/device_context.h"
#include "load/drafter_setup.h"
#include "load/loaded_model.h"
#include "load/model_text.h"
#include "load/options.h"
#include "load/sizing.h"
#include "load/sources.h"

namespace forerun {
namespace {

constexpr double kPoorFirstDraft = 0.25;  // working drafters accept about 0.6 of their first drafts
constexpr double kClearGain = 1.08;       // a ratio beyond the measurement's noise

// `options` name local paths. `notes` holds the notices so far.
std::string inspect_local(EngineOptions options, const DeviceContext& device, std::string notes) {
  const Notify notify = options.on_notice =
      each_once([&](const std::string& message) { notes += "note: " + message + '\n'; });
  const Backend& backend = *device.backend;
  const ModelFolder folder = open_model_folder(options.model);
  const ModelText text(folder.path, folder.spec.config.vocabulary, notify);
  LoadedModel loaded(options, device, folder);
  const Model& model = loaded.model();
  // A trained drafter that does not load is an error here, also under --draft auto.
  const std::optional<DrafterFolder> found = find_drafter(options, model, loaded.tensors(), notify);
  found ? loaded.load_drafter(*found) : loaded.load_drafter();
  const DraftModel* neural = loaded.neural();

  std::string report = fmt::format(
      "device: {}\nmodel: {}\n  {}\n  {} tokens, context {}, end tokens {}, {} chat template\n",
      backend.traits().detail, folder.path.string(), model.info().describe(), model.info().vocabulary,
      model.info().max_length, text.eos_tokens(), text.has_chat_template() ? "a" : "no");
  const std::string memory = describe_memory(model, neural, choose_limits(model, neural, options, notify));
  if (options.draft == "none") return report + "drafter: none\n" + notes + memory;
  report +=
      fmt::format("drafter: {}{}\n", drafter_name(neural, false), found ? ", " + found->path.string() : "");
  report += (neural != nullptr ? neural->describe() : "") + notes + memory;

  const Acceptance own = measure_acceptance(model, neural, text);
  report += fmt::format("acceptance at depths 1 to {}: {:.2f}; {:.2f} tokens per round\n",
                        own.by_depth.size(), fmt::join(own.by_depth, ", "), own.tokens_per_round());
  if (!found || std::holds_alternative<DecoderSpec>(found->config) ||
      std::holds_alternative<AssistantConfig>(found->config))
    return report;
  std::pair<double, std::string> best;
  for (const auto& [change, other] : config_variants(*found, model.info())) {
    loaded.load_drafter(other);
    const double tokens = measure_acceptance(model, loaded.neural(), text).tokens_per_round();
    report += fmt::format("  with {}: {:.2f}\n", change, tokens);
    best = std::max(best, {tokens, change});
  }
  if (best.first > kClearGain * own.tokens_per_round())
    return report + fmt::format("The drafter looks mis-wired. It does better with {}.\n", best.second);
  if (own.by_depth[0] < kPoorFirstDraft)
    return report + "The drafter looks mis-wired, or made for another model. No other setting does better.\n";
  return report + "The drafter looks right.\n";
}

}  // namespace

std::string inspect(const EngineOptions& options) {
  check_options(options);
  std::string notes;
  const DeviceContext device{
      choose_backend(options, [&](const std::string& message) { notes += "note: " + message + '\n'; })};
  std::string report;
  Sources(options, {.drafter = true}).load({}, [&](const EngineOptions& local) {
    report = inspect_local(local, device, notes);
  });
  return report;
}

}  // namespace forerun
