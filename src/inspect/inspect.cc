#include "inspect/inspect.h"

#include <fmt/ranges.h>

#include <algorithm>

#include <utility>

#include "load/drafters.h"
#include "load/formats.h"
#include "load/loading.h"
#include "load/options.h"
#include "load/device_context.h"
#include "load/sizing.h"
#include "load/sources.h"
#include "inspect/probe.h"
#include "inspect/wirings.h"

namespace forerun {
namespace {

constexpr double kPoorFirstDraft = 0.25;  // working drafters have about 0.6 and more
constexpr double kClearGain = 1.08;       // beyond the probe's noise

// `notes` are those so far.
std::string inspect_local(const EngineOptions& options, Backend& backend, std::string notes) {
  const Notify notify = [&](const std::string& message) { notes += "note: " + message + '\n'; };
  const ModelFolder folder = open_model_folder(options.model);
  const ModelText text(folder.path, folder.config.vocabulary, notify);
  const auto tensors = with_adapter(open_stored_tensors(folder.path, Role::kTarget, notify), options, notify);
  const Model model(backend, folder.config, *tensors, notify, target_form(options, backend));
  const Precision precision = drafter_precision(options, backend);
  const std::optional<DrafterFolder> found = find_drafter(options, model, *tensors, notify);
  const std::unique_ptr<DraftModel> neural =
      found ? found->load(model, *tensors, precision) : load_draft_model(options, model, *tensors, notify);

  std::string report = fmt::format(
      "device: {}\nmodel: {}\n  {}\n  {} tokens, context {}, end tokens {}, {} chat template\n",
      backend.traits().detail, folder.path.string(), describe(model.config()), model.config().vocabulary,
      model.config().max_length, text.eos_tokens(), text.has_chat_template() ? "a" : "no");
  const std::string memory =
      describe_memory(model, neural.get(), choose_limits(model, neural.get(), options, notify));
  if (options.draft == "none") return report + "drafter: none\n" + notes + memory;
  report += fmt::format("drafter: {}{}\n", drafter_name(neural.get(), false),
                        found ? ", " + found->path.string() : "");
  report += (neural ? neural->describe() : "") + notes + memory;

  const Acceptance own = probe(model, neural.get(), text);
  report += fmt::format("acceptance at depths 1 to {}: {:.2f}; {:.2f} tokens per round\n",
                        own.by_depth.size(), fmt::join(own.by_depth, ", "), own.tokens_per_round());
  if (!found || std::holds_alternative<ModelConfig>(found->config) ||
      std::holds_alternative<AssistantConfig>(found->config))
    return report;
  std::pair<double, std::string> best;
  for (const auto& [change, other] : other_wirings(*found, model.config())) {
    const double tokens = probe(model, other.load(model, *tensors, precision).get(), text).tokens_per_round();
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
  const std::unique_ptr<Backend> backend =
      choose_backend(options, [&](const std::string& message) { notes += "note: " + message + '\n'; });
  std::string report;
  Sources(options, {.drafter = true}).load(nullptr, [&](const EngineOptions& local) {
    report = inspect_local(local, *backend, notes);
  });
  return report;
}

}  // namespace forerun
