#include "engine/generator.h"

#include <utility>

#include "base/fail.h"
#include "checkpoint/tower_error.h"
#include "load/kv_tiers.h"
#include "load/sizing.h"
#include "load/vision_files.h"
#include "runtime/tokenized_request.h"

namespace forerun {
namespace {

// If the model reads images, adds its tower to `folder` and its image processor to `text`.
ModelFolder with_images(ModelFolder folder, const EngineOptions& options, ModelText& text) {
  if (options.language_model_only || (!text.tokenizer() && options.mmproj.empty())) return folder;
  for_tower([&] {
    if (const std::optional<VisionFiles> files = find_vision_files(options)) {
      folder.spec.tower = std::make_shared<const TowerConfig>(
          text.read_images(read_vision_spec(*files, folder.spec.config, options.image_max_tokens)));
    }
  });
  return folder;
}

}  // namespace

Generator::Generator(EngineOptions local, const std::shared_ptr<DeviceContext>& device)
    : options_(std::move(local)),
      notify_(notifier_of(options_)),
      device_(device),
      files_identity_(identify_files(options_)),
      folder_(open_model_folder(options_.model)),
      text_(folder_.path, folder_.spec.config.vocabulary, notify_, options_.chat_template,
            options_.prompt_form),
      loaded_(options_, *device_, with_images(folder_, options_, text_)) {
  text_.allow_links(link_rules_of(options_));
  loaded_.load_drafter();
  const DraftModel* neural = loaded_.neural();
  max_depth_ = deepest_of(neural);
  if (loaded_.model().is_last_stage()) tree_ = static_tree(options_.tree, max_depth_);
  limits_ = choose_limits(loaded_.model(), neural, options_, notify_);
  const HostTier host = choose_host_tier(loaded_.model(), neural, options_, limits_);
  limits_.tiers = host.limits;
  kv_folder_ = open_kv_folder(loaded_, options_, files_identity_);
  create_core();
  info_ = {.device = device_->backend->traits().name,
           .hardware = device_->backend->traits().detail,
           .drafter = custom_drafter_ != nullptr ? "custom"
                      : drafter_                 ? drafter_name(neural, options_.with_lookup)
                                                 : "none",
           .max_model_len = limits_.max_length,
           .max_batch = limits_.max_batch * core().replicas(),
           .default_sampling = text_.default_sampling(),
           .samples_by_default = text_.samples_by_default(),
           .memory = describe_memory(loaded_.model(), neural, limits_),
           .vocabulary = loaded_.model().info().vocabulary};
  if (host.bytes > 0)
    info_.memory += fmt::format("  host: up to {} for the prefix cache\n", format_bytes(host.bytes));
  if (neural != nullptr) watch_.emplace(notify_, options_.draft != "auto");
  if (drafter_ && neural == nullptr && custom_drafter_ == nullptr && !options_.with_lookup)
    notify_("--no-lookup is ignored, since lookup is the only drafter");
}

EngineCore& Generator::core() const {
  if (!core_) fail("the engine has no weights, since loading new ones failed; call update_weights again");
  return *core_;
}

void Generator::create_core() {
  limits_.suppressed_tokens = static_cast<int>(text_.suppressed_tokens().size());
  if (options_.draft_function) {
    auto made = std::make_unique<FunctionDrafter>(loaded_.model(), options_.draft_function);
    custom_drafter_ = made.get();
    drafter_ = std::move(made);
  } else {
    drafter_ = make_drafter(loaded_.model(), loaded_.neural(), options_.with_lookup, limits_);
  }
  core_ = std::make_unique<EngineCore>(loaded_.model(), limits_, text_.eos_tokens(), drafter_.get(),
                                       kv_folder_.get());
  if (HostWeights* host = device_->backend->host_weights()) host->resize_cache(limits_.expert_cache_bytes);
}

void Generator::update_weights(std::vector<NamedTensor> tensors, WeightsOf owner) {
  if (device_->world() != nullptr)
    fail("weights cannot be updated on several ranks; save them and start again");
  if (owner == WeightsOf::kDrafter && !loaded_.drafter_folder())
    fail("the drafter \"{}\" has no weights of its own to update; start the engine with a trained one",
         info_.drafter);
  loaded_.replace_tensors(std::move(tensors), owner);
  core_.reset();
  if (HostWeights* host = device_->backend->host_weights()) host->resize_cache(0);
  if (std::exchange(kv_folder_, nullptr))
    notify_("--kv-dir is no longer used, since no file identifies the new weights");
  drafter_.reset();
  custom_drafter_ = nullptr;
  loaded_.reload();
  create_core();
}

void Generator::require_same_on_all_ranks() const {
  if (device_->world() == nullptr) return;
  // Only the last pipeline stage has a trained drafter.
  const std::string drafter =
      device_->pipeline && !loaded_.drafts_itself() ? "of the last stage" : info_.drafter;
  if (device_->pipeline && device_->ranks)
    require_same(device_->ranks->world(), "the drafter " + info_.drafter);
  require_same(
      *device_->world(),
      fmt::format("the model {}, quantisation {}, the KV cache type {}, the drafter {}, a batch of {}, "
                  "{} tokens, chunks of {}, {} blocks, {} nodes and image tiles of {} tokens",
                  loaded_.fingerprint(), options_.quant, options_.kv_cache_dtype, drafter, limits_.max_batch,
                  limits_.max_length, limits_.prefill_chunk, limits_.blocks, limits_.drafts.max_nodes,
                  limits_.images.tile_rows));
}

EngineLoad Generator::load() const {
  const int blocks = limits_.blocks * core().replicas();
  const int used = blocks - core().total(&Scheduler::free_blocks);
  const int waiting = core().total(&Scheduler::waiting);
  return {core().unfinished() - waiting, waiting + requests_.queued(),          blocks * limits_.kv_shards,
          used * limits_.kv_shards,      core().total(&Scheduler::preemptions), core().has_disk_work()};
}

EngineParts::Prepared Generator::prepare(const Request& request, const std::stop_token& stop) const {
  check_range("draft_tokens", request.draft_tokens, 0, kMaxNodes - 1);
  Preparation own = prepare_request(request, text_, folder_.spec.config.vocabulary, limits_.max_length, stop);
  suppress_tokens(own.tokenized, text_.suppressed_tokens());
  if (own.tokenized.scores_prompt && limits_.images.is_bidirectional && !own.tokenized.images.tiles.empty())
    fail(
        "this model's image tokens see each other, so a prompt with images has no log-probabilities; leave "
        "echo out");
  own.tokenized.cache_salt = request.cache_salt;
  own.tokenized.tree = request.tree.empty() ? tree_ : static_tree(request.tree, max_depth_);
  own.tokenized.max_nodes = request.draft_tokens.value_or(kMaxNodes - 1) + 1;
  if (!request.prediction.empty() && !info_.drafter.ends_with("lookup"))
    own.notices.emplace_back("a request's prediction is not used, since lookup is off");
  return std::make_shared<const Preparation>(std::move(own));
}

RequestId Generator::start(const Prepared& prepared, int choice) {
  const auto& own = std::get<std::shared_ptr<const Preparation>>(prepared);
  if (unfinished() == 0 && take_drafter_failure())
    notify_("the draft function failed in the last round of earlier requests");
  for (const std::string& notice : own->notices) notify_once_(notice);
  core();  // throws if a weight update has failed
  return requests_.add(own, choice);
}

void Generator::cancel(RequestId id) {
  if (unfinished() > 0) requests_.cancel(id, core());
}

void Generator::check_drafter() {
  if (const std::exception_ptr failure = take_drafter_failure()) std::rethrow_exception(failure);
}

std::vector<Update> Generator::step() {
  check_drafter();
  requests_.feed(core(), 2 * info_.max_batch);  // enough to fill every slot that a round frees
  const double start = requests_.clock();
  const StepReport report = core().step();
  if (!report.disk_error.empty())
    notify_once_("the prefix cache cannot write to --kv-dir: " + report.disk_error);
  if (watch_) watch_->add(report.progress);
  return requests_.take(report, start, core());
}

}  // namespace forerun
