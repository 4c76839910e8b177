#include "engine/sources.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/fail.h"
#include "engine/drafter_folder.h"
#include "engine/loading.h"
#include "engine/model_text.h"
#include "io/gguf/file.h"
#include "model/adapter.h"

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

ModelConfig Sources::config() {
  if (needs_.shape) return *needs_.shape;
  ModelConfig config;
  hub_.attempt([&] { config = open_model_folder(model_->configs()).config; });
  return config;
}

void Sources::load(Ranks* ranks, const std::function<void(const EngineOptions& local)>& use) {
  if (ranks != nullptr) {
    hub_.attempt([&] { fetch(); });
    if (!ranks_agree(ranks)) {
      hub_.drop_updates("not all ranks got the same revisions");
      require_agreement(ranks);
    }
  }
  hub_.attempt([&] { use(fetch()); });
  hub_.move_refs();
}

// The model's weights are the largest, so they come last.
EngineOptions Sources::fetch() {
  const auto is_missing = [](Source* source) { return source != nullptr && !source->is_complete(); };
  if (std::ranges::any_of(std::array{model_.get(), adapter_.get(), drafter_.get()}, is_missing))
    refuse_before_weights();
  EngineOptions local = options_;
  if (adapter_) local.lora = adapter_->complete();
  if (drafter_) local.draft = drafter_->complete();
  if (model_) local.model = model_->complete();
  return local;
}

// Loading makes all of these checks again, and gives their notices.
void Sources::refuse_before_weights() {
  const Notify quiet = [](const std::string&) {};
  EngineOptions local = options_;
  if (model_) local.model = model_->configs();
  const ModelConfig config = needs_.shape ? *needs_.shape : open_model_folder(local.model).config;
  if (options_.max_model_len > config.max_length) {
    fail("--max-model-len is {}, but the model's context has {} tokens; ask for no more",
         options_.max_model_len.value_or(0), config.max_length);
  }
  if (needs_.weights) {
    const ModelText text(std::filesystem::path(local.model), config.vocabulary, quiet,
                         options_.chat_template);
    if (gguf::is_file(local.model)) open_stored_tensors(local.model, Role::kTarget, quiet);
  }
  if (adapter_) {
    check_adapter_config(adapter_->configs());
    const Adapter adapter(adapter_->headers(), quiet);
  }
  if (drafter_) check_drafter(*drafter_, local, config);
}

// A path has no commit, and agrees with any.
bool Sources::ranks_agree(Ranks* ranks) {
  if (ranks == nullptr) return true;
  bool agree = true;
  for (Source* source : {model_.get(), adapter_.get(), drafter_.get()}) {
    std::array<char, 40> own{};
    if (source != nullptr) source->commit().copy(own.data(), own.size());
    const auto all = ranks->world().gather(own);
    std::set commits(all.begin(), all.end());
    commits.erase(decltype(own){});
    agree &= commits.size() <= 1;
  }
  return agree;
}

void Sources::require_agreement(Ranks* ranks) {
  if (ranks_agree(ranks)) return;
  fail(
      "the ranks have different revisions of the model, the adapter or the drafter from the hub; let every "
      "host reach the hub, or name the same commit on all as owner/name@commit");
}

}  // namespace forerun
