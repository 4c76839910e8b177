#include "engine/engine_parts.h"

#include <utility>

#include "base/fail.h"
#include "load/formats.h"
#include "load/sizing.h"
#include "load/sources.h"

namespace forerun {

std::unique_ptr<Engine::Parts> Engine::Parts::load(const EngineOptions& options) {
  Sources sources(options);
  const auto site = std::make_shared<DeviceContext>(
      open_device(options, [&] { return sources.config(); }, notifier_of(options)));
  std::unique_ptr<Parts> parts;
  sources.load(site->ranks.get(),
               [&](const EngineOptions& local) { parts = std::make_unique<Parts>(local, site); });
  if (site->ranks) {
    check_agreement(*parts->model,
                    fmt::format("the model {}, --quant {}, --kv-cache-dtype {} and the drafter {}",
                                fingerprint_of(*parts->tensors, parts->folder.config.hidden) +
                                    describe_adapter(parts->options),
                                options.quant, options.kv_cache_dtype, parts->info.drafter),
                    parts->limits);
  }
  return parts;
}

Engine::Parts::Parts(EngineOptions local, std::shared_ptr<DeviceContext> opened)
    : options(std::move(local)),
      notify(notifier_of(options)),
      shared_site(std::move(opened)),
      folder(open_model_folder(options.model)),
      text(folder.path, folder.config.vocabulary, notify, options.chat_template),
      tensors(with_adapter(open_stored_tensors(folder.path, Role::kTarget, notify), options, notify)) {
  check_prompt_form(text, options);
  load_model();
  neural = load_draft_model(options, *model, *tensors, notify, &drafter_folder);
  deepest = deepest_of(neural.get());
  tree = static_tree(options.tree, deepest);
  limits = choose_limits(*model, neural.get(), options, notify);
  start_rounds();
  info = describe();
  if (neural) watch.emplace(notify, options.draft != "auto");
  if (drafter && !neural && own_drafter == nullptr && !options.with_lookup)
    notify("--no-lookup is ignored, since lookup is the only drafter");
}

EngineInfo Engine::Parts::describe() const {
  return {.device = site.backend->traits().name,
          .hardware = site.backend->traits().detail,
          .drafter = own_drafter != nullptr ? "custom"
                     : drafter              ? drafter_name(neural.get(), options.with_lookup)
                                            : "none",
          .max_model_len = limits.max_length,
          .max_batch = limits.max_batch * core().replicas(),
          .default_sampling = text.default_sampling(),
          .samples_by_default = text.samples_by_default(),
          .memory = describe_memory(*model, neural.get(), limits),
          .vocabulary = model->config().vocabulary};
}

EngineCore& Engine::Parts::core() const {
  if (!core_) fail("the engine has no weights, since loading new ones failed; call update_weights again");
  return *core_;
}

void Engine::Parts::load_model() {
  model.reset();
  model = std::make_unique<Model>(*site.backend, folder.config, *tensors, tell_once,
                                  target_form(options, *site.backend, site.ranks.get()));
}

void Engine::Parts::start_rounds() {
  limits.suppressed_tokens = static_cast<int>(text.suppressed_tokens().size());
  if (options.draft_function) {
    auto made = std::make_unique<FunctionDrafter>(*model, options.draft_function);
    own_drafter = made.get();
    drafter = std::move(made);
  } else {
    drafter = make_drafter(*model, neural.get(), options.with_lookup, limits);
  }
  core_ = std::make_unique<EngineCore>(*model, limits, text.eos_tokens(), drafter.get());
}

bool Engine::Parts::replace_tensors(std::vector<NamedTensor> changed, WeightsOf owner) {
  if (!drafter_folder) {
    if (owner == WeightsOf::kDrafter)
      fail("the drafter \"{}\" has no weights of its own to update; start the engine with a trained one",
           info.drafter);
    tensors->replace(std::move(changed));
    return true;
  }
  const std::string& prefix = drafter_folder->prefix;
  Tensors& drafters_files = *drafter_folder->tensors;
  if (!drafter_folder->is_targets) {
    (owner == WeightsOf::kModel ? drafters_files : *tensors).replace({});  // they are read again too
    (owner == WeightsOf::kModel ? *tensors : drafters_files).replace(std::move(changed));
    return owner == WeightsOf::kModel;
  }
  std::vector<NamedTensor> drafters;
  std::ranges::copy_if(changed, std::back_inserter(drafters),
                       [&](const NamedTensor& tensor) { return tensor.name.starts_with(prefix); });
  if (owner == WeightsOf::kDrafter && drafters.size() < changed.size())
    fail("the drafter's tensors have names that start with {}; update the others as the model's", prefix);
  tensors->replace(std::move(changed));
  drafters_files.replace(std::move(drafters));
  return true;
}

// The old weights go first, so that a device needs no room for both.
void Engine::Parts::update_weights(std::vector<NamedTensor> changed, WeightsOf owner) {
  const bool changes_model = replace_tensors(std::move(changed), owner);
  core_.reset();
  drafter.reset();
  own_drafter = nullptr;
  neural.reset();
  if (changes_model || !model) load_model();
  if (drafter_folder) {
    neural = drafter_folder->load(*model, *tensors, drafter_precision(options, *site.backend));
  } else if (deepest) {  // the only neural drafter without a folder
    options.draft = "self";
    neural = load_draft_model(options, *model, *tensors, notify);
  }
  start_rounds();
}

}  // namespace forerun
