#include "engine/engine_parts.h"

#include <utility>

#include "base/fail.h"
#include "load/sizing.h"
#include "load/sources.h"

namespace forerun {

std::unique_ptr<Engine::Parts> Engine::Parts::load(const EngineOptions& options) {
  Sources sources(options);
  const auto device = std::make_shared<DeviceContext>(
      open_device(options, [&] { return sources.spec(); }, notifier_of(options)));
  std::unique_ptr<Parts> parts;
  sources.load(device->ranks.get(),
               [&](const EngineOptions& local) { parts = std::make_unique<Parts>(local, device); });
  if (!device->ranks) return parts;
  // Each rank drafts and samples for itself, and relies on getting the same bits as the others.
  const Limits& own = parts->limits;
  require_same(
      device->ranks->world(),
      fmt::format("the model {}, quantisation {}, the KV cache type {}, the drafter {}, a batch of {}, "
                  "{} tokens, chunks of {}, {} blocks and {} nodes",
                  parts->loaded.fingerprint(), options.quant, options.kv_cache_dtype, parts->info.drafter,
                  own.max_batch, own.max_length, own.prefill_chunk, own.blocks, own.drafts.max_nodes));
  return parts;
}

Engine::Parts::Parts(EngineOptions local, std::shared_ptr<DeviceContext> opened)
    : options(std::move(local)),
      notify(notifier_of(options)),
      device(std::move(opened)),
      folder(open_model_folder(options.model)),
      text(folder.path, folder.spec.config.vocabulary, notify, options.chat_template, options.prompt_form),
      loaded(options, *device, folder) {
  loaded.load_drafter();
  const DraftModel* neural = loaded.neural();
  max_depth = deepest_of(neural);
  tree = static_tree(options.tree, max_depth);
  limits = choose_limits(loaded.model(), neural, options, notify);
  create_core();
  info = {.device = device->backend->traits().name,
          .hardware = device->backend->traits().detail,
          .drafter = custom_drafter != nullptr ? "custom"
                     : drafter                 ? drafter_name(neural, options.with_lookup)
                                               : "none",
          .max_model_len = limits.max_length,
          .max_batch = limits.max_batch * core().replicas(),
          .default_sampling = text.default_sampling(),
          .samples_by_default = text.samples_by_default(),
          .memory = describe_memory(loaded.model(), neural, limits),
          .vocabulary = loaded.model().info().vocabulary};
  if (neural != nullptr) watch.emplace(notify, options.draft != "auto");
  if (drafter && neural == nullptr && custom_drafter == nullptr && !options.with_lookup)
    notify("--no-lookup is ignored, since lookup is the only drafter");
}

EngineCore& Engine::Parts::core() const {
  if (!core_) fail("the engine has no weights, since loading new ones failed; call update_weights again");
  return *core_;
}

void Engine::Parts::create_core() {
  limits.suppressed_tokens = static_cast<int>(text.suppressed_tokens().size());
  if (options.draft_function) {
    auto made = std::make_unique<FunctionDrafter>(loaded.model(), options.draft_function);
    custom_drafter = made.get();
    drafter = std::move(made);
  } else {
    drafter = make_drafter(loaded.model(), loaded.neural(), options.with_lookup, limits);
  }
  core_ = std::make_unique<EngineCore>(loaded.model(), limits, text.eos_tokens(), drafter.get());
}

void Engine::Parts::update_weights(std::vector<NamedTensor> changed, WeightsOf owner) {
  if (owner == WeightsOf::kDrafter && !loaded.drafter_folder())
    fail("the drafter \"{}\" has no weights of its own to update; start the engine with a trained one",
         info.drafter);
  loaded.replace_tensors(std::move(changed), owner);
  core_.reset();
  drafter.reset();
  custom_drafter = nullptr;
  loaded.reload();
  create_core();
}

}  // namespace forerun
