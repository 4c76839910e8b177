#include "load/sources.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/fail.h"
#include "checkpoint/adapter.h"
#include "checkpoint/tower_error.h"
#include "io/gguf/file.h"
#include "load/drafter_setup.h"
#include "load/loaded_model.h"
#include "load/mmproj_search.h"
#include "load/model_text.h"
#include "load/pooling_spec.h"
#include "load/vision_files.h"

namespace forerun {

Sources::Sources(EngineOptions options, Needs needs)
    : options_(std::move(options)),
      needs_(std::move(needs)),
      hub_(notifier_of(options_), options_.on_download) {
  if (!needs_.shape)
    model_ =
        hub_.open_model(options_.model, needs_.weights ? Hub::Weights::kSafetensors : Hub::Weights::kNone);
  if (!options_.lora.empty())
    adapter_ = hub_.open_files(options_.lora, kAdapterConfigFile, kAdapterWeightsFile);
  if (needs_.drafter && names_drafter_files(options_.draft))
    drafter_ = hub_.open_model(options_.draft, Hub::Weights::kOrTorchArchive);
}

DecoderSpec Sources::spec() {
  if (needs_.shape) return *needs_.shape;
  DecoderSpec spec;
  hub_.attempt([&] { spec = open_model_folder(model_->configs()).spec; });
  return spec;
}

void Sources::load(const DeviceContext& device, const std::function<void(const EngineOptions& local)>& use) {
  if (device.world() != nullptr) {
    load_together(device, use);
  } else {
    hub_.attempt([&] { fetch_and_use(use); });
  }
  hub_.move_refs();
}

// A rank reads only its shard of the weights, so a new revision may fail on one rank and load on the others.
void Sources::load_together(const DeviceContext& device,
                            const std::function<void(const EngineOptions& local)>& use) {
  Peers& world = *device.world();
  // A rank that fails can stop only those that wait for all ranks, and not those that wait for their stage.
  const bool can_retry = !device.pipeline || !device.ranks;
  for (;;) {
    hub_.attempt([&] { fetch(); });
    if (!ranks_agree(world)) {
      hub_.drop_updates("not all ranks got the same revisions");
      if (!ranks_agree(world))
        fail(
            "the ranks have different revisions of the model, the adapter or the drafter from the hub; let "
            "every host reach the hub, or name the same commit on all as owner/name@commit");
    }
    if (std::ranges::max(world.gather<int>(hub_.has_updates())) == 0 || !can_retry) return fetch_and_use(use);
    const std::optional<std::string> error = try_together(world, [&] { fetch_and_use(use); });
    if (!error) return;
    hub_.drop_suspect(*error);
  }
}

// Downloads what is missing, with the largest part, the model's weights, last.
EngineOptions Sources::fetch() {
  const auto is_missing = [](Source* source) { return source != nullptr && !source->is_complete(); };
  if (std::ranges::any_of(std::array{model_.get(), adapter_.get(), drafter_.get()}, is_missing))
    check_before_download();
  EngineOptions local = options_;
  if (adapter_) local.lora = adapter_->complete();
  if (drafter_) local.draft = drafter_->complete();
  if (model_) local.model = model_->complete();
  if (needs_.images && local.mmproj.empty() && gguf::is_file(local.model)) local.mmproj = fetch_mmproj(local);
  return local;
}

// If the download fails during an update, this throws, so that the cached revision is used with its tower.
std::string Sources::fetch_mmproj(const EngineOptions& local) {
  if (const auto known = found_mmprojs_.find(local.model); known != found_mmprojs_.end())
    return known->second;
  const Notify notify = each_once(notifier_of(options_));  // it escapes and shortens the hub's file names
  std::string path;
  if (!read_pooling_spec(local, [](const std::string&) {})) {
    try {
      path = find_mmproj(*model_, notify);
    } catch (const Error& error) {
      if (hub_.has_updates()) throw;
      notify(fmt::format("images are off, since the mmproj file cannot be fetched: {}", error.what()));
    }
  }
  return found_mmprojs_[local.model] = path;
}

// A bad tower must not keep its model from reading text, unless the user has asked for images with a flag.
void Sources::fetch_and_use(const std::function<void(const EngineOptions& local)>& use) {
  EngineOptions local = fetch();
  const Notify notify = notifier_of(options_);
  try {
    use(local);
    if (local.mmproj != options_.mmproj)
      notify(fmt::format("reading images with {}", std::filesystem::path(local.mmproj).filename().string()));
  } catch (const TowerError& error) {
    if (!options_.mmproj.empty()) fail("the tower of --mmproj does not load: {}", OptionText::of(error));
    if (options_.image_max_tokens)
      fail("--image-max-tokens is given, but the vision tower does not load: {}", OptionText::of(error));
    const std::string tower = local.mmproj.empty() ? "the vision tower" : "the mmproj file";
    notify(fmt::format("images are off, since {} does not load: {}", tower, error.what()));
    local.mmproj.clear();
    local.language_model_only = true;
    use(local);
  }
}

// Runs every check that needs only configs and headers, so that a mistake costs no download of weights. It
// prints no notices, since loading repeats the checks.
void Sources::check_before_download() {
  const Notify quiet = [](const std::string&) {};
  EngineOptions local = options_;
  if (model_) local.model = model_->configs();
  if (const std::optional<PoolingSpec> pooling = model_ ? read_pooling_spec(local, quiet) : std::nullopt) {
    const ModelText text(std::filesystem::path(local.model), pooling->vocabulary, quiet);
    return;
  }
  const DecoderSpec spec = needs_.shape ? *needs_.shape : open_model_folder(local.model).spec;
  const DecoderConfig& config = spec.config;
  check_max_model_len(options_, config.max_length);
  if (needs_.weights) {
    const ModelText text(std::filesystem::path(local.model), config.vocabulary, quiet, options_.chat_template,
                         options_.prompt_form);
    if (!options_.mmproj.empty()) find_vision_files(local);
    if (gguf::is_file(local.model)) open_stored_tensors(local.model, Role::kTarget, quiet);
  }
  // Fetching the headers takes two HTTP requests for each shard, so it is done only when a check needs them.
  const auto open_headers = [&] { return open_stored_tensors(model_->headers(), Role::kTarget, quiet); };
  if (adapter_) {
    check_adapter_config(adapter_->configs());
    local.lora = adapter_->headers();
    if (needs_.weights) {
      apply_adapter(open_headers(), local.lora, quiet, /*threads=*/1);
    } else {
      const Adapter adapter(local.lora, quiet);
    }
  }
  if (drafter_) check_drafter(*drafter_, local, spec);
  if (needs_.weights && (needs_.tree || (needs_.drafter && options_.draft == "mtp"))) {
    std::unique_ptr<Tensors> headers;
    const bool may_draft =
        may_load_drafter(local, spec, [&]() -> Tensors& { return *(headers = open_headers()); });
    if (needs_.tree) static_tree(options_.tree, may_draft ? std::optional(kMaxNodes) : std::nullopt);
  }
}

// Whether all ranks have the same hub commits. A local path has none, and agrees with any.
bool Sources::ranks_agree(Peers& world) {
  bool agree = true;
  for (Source* source : {model_.get(), adapter_.get(), drafter_.get()}) {
    std::array<char, 40> own{};
    if (source != nullptr) source->commit().copy(own.data(), own.size());
    const auto all = world.gather(own);
    std::set commits(all.begin(), all.end());
    commits.erase(decltype(own){});
    agree &= commits.size() <= 1;
  }
  return agree;
}

}  // namespace forerun
