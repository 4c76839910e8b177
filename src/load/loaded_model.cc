#include "load/loaded_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/thread_pool.h"
#include "checkpoint/adapter.h"
#include "draft/model_drafter.h"
#include "io/gguf/file.h"
#include "io/model_files.h"
#include "load/formats.h"
#include "load/importance.h"
#include "load/placement.h"
#include "load/sizing.h"
#include "models/registry.h"

namespace forerun {
namespace {

// Self-drafting with a 4-bit copy pays only if a step reads at least this many bytes of weights. On a GPU,
// smaller steps are bound by kernel latency.
constexpr double kLeastStepBytesOnCpu = 5e8;
constexpr double kLeastStepBytesOnGpu = 5e9;

// A 4-bit copy of a model that is already quantised saves too little.
bool self_may_pay(const Model& target) {
  return !target.stack().is_quantized() &&
         target.info().step_bytes() / target.rank_layout().tp >=
             (target.backend().traits().host_visible_memory ? kLeastStepBytesOnCpu : kLeastStepBytesOnGpu);
}

// All ranks call it together. Pipeline stages without the drafter pass null.
bool shortens_context(const EngineOptions& options, const Model& target, const DraftModel* neural) {
  if (options.kv_cache_tokens || !target.on_any_rank(neural != nullptr)) return false;
  const auto context = [&](const DraftModel* with) {
    return choose_limits(target, with, options, [](auto&) {}).max_length;
  };
  // Beside weights in host memory the context is cut anyway, and drafts gain the most.
  return context(neural) < (target.host_layers().empty()
                                ? options.max_model_len.value_or(target.info().max_length)
                                : context(nullptr) / 2);
}

}  // namespace

ModelFolder open_model_folder(const std::filesystem::path& path) {
  const ModelFiles files(path);
  if (!files.has("config.json"))
    fail("{} has no config.json; name the folder of a Hugging Face model, or a GGUF file", path.string());
  return {path, read_decoder_spec(files.json("config.json"), files.source("config.json"))};
}

LoadedModel::LoadedModel(EngineOptions options, const DeviceContext& device, ModelFolder folder,
                         std::unique_ptr<Tensors> weights)
    : options_(std::move(options)),
      notify_(each_once(notifier_of(options_))),
      device_(device),
      folder_(std::move(folder)),
      tensors_(weights ? std::move(weights) : open_stored_tensors(folder_.path, Role::kTarget, notify_)) {
  if (!options_.mmproj.empty())
    tensors_ = with_mmproj(std::move(tensors_), folder_.path, options_.mmproj, notify_);
  if (!options_.lora.empty())
    tensors_ =
        apply_adapter(std::move(tensors_), options_.lora, notify_, options_.threads.value_or(usable_cores()));
  load_target();
}

std::string LoadedModel::fingerprint() const {
  return fingerprint_of(*tensors_, folder_.spec.config) +
         (options_.lora.empty() ? "" : " with the adapter " + adapter_fingerprint(options_.lora));
}

void LoadedModel::load_target() {
  model_.reset();
  ModelOptions own = target_options(options_, *device_.backend, device_.ranks.get());
  own.pipeline = device_.pipeline.get();
  own.host_ranks = device_.host_ranks;
  own.place = [this](const Model& model, std::span<PendingWeight> weights) {
    EngineOptions options = options_;
    if (model.options().original != nullptr) {
      options.cpu_experts = options.cpu_layers = std::nullopt;  // a copy that drafts goes where it fits
    } else if (host_layers_) {
      options.cpu_experts = host_layers_->experts;
      options.cpu_layers = host_layers_->whole;
    }
    return place_weights(model, weights, options);
  };
  model_ = std::make_unique<Model>(*device_.backend, folder_.spec, *tensors_, notify_, own);
  if (!host_layers_.emplace(model_->host_layers()).empty()) notify_(describe_placement(*model_));
  is_target_stale_ = false;
}

void LoadedModel::load_drafter() {
  if (options_.draft_function) return;
  if (options_.draft_tokens == 0) {
    if (options_.draft != "auto" && options_.draft != "none")
      notify_(fmt::format("--draft {} is not used, since --draft-tokens is 0", options_.draft));
  } else if (options_.draft == "auto") {
    choose_drafter();
  } else if (options_.draft == "self") {
    load_self_drafter();
  } else {
    load_trained_drafter();
  }
}

void LoadedModel::load_trained_drafter() {
  if (!model_->is_last_stage()) return;
  if (std::optional<DrafterFolder> found = find_drafter(options_, *model_, *tensors_, notify_))
    load_drafter(*std::move(found));
}

void LoadedModel::load_drafter(DrafterFolder folder) {
  neural_.reset();
  neural_ =
      drafter_folder_.emplace(std::move(folder))
          .load(*model_, *tensors_, {drafter_precision(options_, *device_.backend), options_.draft_window});
}

void LoadedModel::load_self_drafter() {
  const Precision precision = self_precision(options_, *device_.backend);
  // The refit doubles the time that the copy takes to make, so a start with default settings goes without it.
  const bool refits = options_.draft == "self" && precision == Precision::kInt4;
  neural_ = make_self_drafter(*model_, *tensors_,
                              {precision, options_.draft_window, refits ? measure_importances : nullptr});
  drafts_itself_ = true;
}

// Returns false, with a notice, if the candidate fails to load or would shorten the context.
bool LoadedModel::try_drafter(const std::string& candidate, const std::function<void()>& load) {
  std::string reason = "another rank lacks the memory";
  const auto passes = [&](const std::function<void()>& step) {
    bool has_failed = false;
    try {
      step();
    } catch (const Error& error) {
      reason = error.what();
      has_failed = true;
    }
    return !model_->on_any_rank(has_failed);
  };
  const auto check_context = [&] {
    if (shortens_context(options_, *model_, neural_.get()))
      fail("its memory would shorten the context; lower --max-model-len to use it");
  };
  if (passes(load) && passes(check_context)) return true;
  notify_(fmt::format("drafting with lookup alone, since {} does not fit: {}", candidate, reason));
  neural_.reset();
  drafter_folder_.reset();
  drafts_itself_ = false;
  return false;
}

// For --draft auto: a trained drafter if there is one, else a 4-bit copy if it may pay.
void LoadedModel::choose_drafter() {
  const Model& target = *model_;
  const bool has_none =
      try_drafter("the trained drafter for this model", [&] { load_trained_drafter(); }) && !neural_;
  if (target.from_last_stage(has_none && self_may_pay(target) ? 1 : 0) == 0) return;
  const Precision precision = self_precision(options_, target.backend());
  const std::string copy =
      fmt::format("{} {}-bit copy of the model", bits_in(precision) == 8 ? "an" : "a", bits_in(precision));
  const bool is_loaded = try_drafter(copy, [&] {
    const std::size_t bytes = self_drafter_bytes(target, precision);
    if (target.on_any_rank(2 * bytes > target.free_memory()))
      fail("its {} are more than half of the free memory; --draft self takes it anyway",
           format_bytes(static_cast<double>(bytes)));
    load_self_drafter();
  });
  if (!is_loaded) return;
  notify_(fmt::format("drafting with {} ({}), since it has no trained drafter{}", copy,
                      format_bytes(static_cast<double>(neural_->bytes())),
                      target.info().is_trainable && !gguf::is_file(options_.model)
                          ? "; `forerun train` makes a faster one"
                          : ""));
}

void LoadedModel::replace_tensors(std::vector<NamedTensor> changed, WeightsOf owner) {
  const bool is_models = owner == WeightsOf::kModel;
  if (!drafter_folder_) {
    FORERUN_CHECK(is_models);
    tensors_->replace(std::move(changed));
  } else if (Tensors& drafters_files = *drafter_folder_->tensors; !drafter_folder_->shares_target_files) {
    (is_models ? drafters_files : *tensors_).replace({});  // checks that the other files are unmodified
    (is_models ? *tensors_ : drafters_files).replace(std::move(changed));
    if (!is_models) return;
  } else {
    // An MTP layer is stored in the target's files, which the target and the drafter have each opened.
    const std::string& prefix = drafter_folder_->prefix;
    std::vector<NamedTensor> drafters;
    std::ranges::copy_if(changed, std::back_inserter(drafters),
                         [&](const NamedTensor& tensor) { return tensor.name.starts_with(prefix); });
    if (!is_models && drafters.size() < changed.size())
      fail("the drafter's tensors have names that start with {}; update the others as the model's", prefix);
    tensors_->replace(std::move(changed));
    drafters_files.replace(std::move(drafters));
  }
  is_target_stale_ = true;
}

void LoadedModel::reload() {
  neural_.reset();
  if (is_target_stale_) load_target();
  if (drafter_folder_) load_drafter(*drafter_folder_);
  if (drafts_itself_) load_self_drafter();
}

bool may_load_drafter(const EngineOptions& options, const DecoderSpec& target,
                      const std::function<const Tensors&()>& headers) {
  if (!loads_drafter(options) || options.draft == "none" || options.draft == "lookup") return false;
  if (options.draft == "auto" && target.info().step_bytes() >= kLeastStepBytesOnCpu) return true;
  return (options.draft != "auto" && options.draft != "mtp") || may_find_drafter(options, target, headers());
}

}  // namespace forerun
