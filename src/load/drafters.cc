#include "load/drafters.h"

#include "base/fail.h"
#include "draft/lookup_drafter.h"
#include "draft/model_drafter.h"
#include "draft/tree_choices.h"
#include "io/gguf/file.h"
#include "load/formats.h"
#include "load/sizing.h"
#include "runtime/model_runner.h"

namespace forerun {
namespace {

std::unique_ptr<DraftModel> copy_of(const Model& target, Tensors& target_tensors,
                                    const EngineOptions& options) {
  ModelConfig config = target.config();
  narrow(config, options.draft_window);
  return make_self_drafter(target, config, target_tensors, self_precision(options, target.backend()));
}

// Its memory counts with the rounds'.
bool shortens_context(const EngineOptions& options, const Model& target, const DraftModel& neural) {
  return !options.kv_cache_tokens && choose_limits(target, &neural, options, [](auto&) {}).max_length <
                                         options.max_model_len.value_or(target.config().max_length);
}

// Below these sizes the weights are too little of a step's time: on a GPU, the kernels' latencies bound it.
constexpr double kLeastStepBytesOnCpu = 5e8;
constexpr double kLeastStepBytesOnGpu = 5e9;

// Against 8-bit weights, 4 bits save too little.
bool self_may_pay(const Model& target) {
  return !target.is_quantised() &&
         target.config().step_bytes() / target.rank_layout().tp >=
             (target.backend().traits().host_visible_memory ? kLeastStepBytesOnCpu : kLeastStepBytesOnGpu);
}

std::unique_ptr<DraftModel> choose_draft_model(const EngineOptions& options, const Model& target,
                                               Tensors& target_tensors, const Notify& notify,
                                               std::optional<DrafterFolder>& folder) {
  std::string candidate = "the trained drafter for this model";
  try {
    std::unique_ptr<DraftModel> neural;
    folder = find_drafter(options, target, target_tensors, notify);
    if (folder) {
      neural = folder->load(target, target_tensors, drafter_precision(options, target.backend()));
    } else if (self_may_pay(target)) {
      const Precision precision = self_precision(options, target.backend());
      candidate = fmt::format("{}-bit copy of the model", precision == Precision::kInt4   ? "a 4"
                                                          : precision == Precision::kBf16 ? "a 16"
                                                                                          : "an 8");
      std::size_t bytes = self_drafter_bytes(target, precision);
      if (target.ranks() != nullptr) bytes = target.ranks()->most(bytes);  // so that all ranks choose alike
      if (2 * bytes > target.free_memory())
        fail("its {} are more than half of the free memory; --draft self takes it anyway",
             format_bytes(static_cast<double>(bytes)));
      neural = copy_of(target, target_tensors, options);
    }
    if (neural && shortens_context(options, target, *neural))
      fail("its memory would shorten the context; lower --max-model-len to use it");
    if (neural && !folder)
      notify(fmt::format("drafting with {} ({}), since it has no trained drafter{}", candidate,
                         format_bytes(static_cast<double>(neural->bytes())),
                         target.config().is_trainable && !gguf::is_file(options.model)
                             ? "; `forerun train` makes a faster one"
                             : ""));
    return neural;
  } catch (const Error& error) {
    notify(fmt::format("drafting with lookup alone, since {} does not fit: {}", candidate, error.what()));
    folder.reset();
    return nullptr;
  }
}

}  // namespace

std::unique_ptr<DraftModel> load_draft_model(const EngineOptions& options, const Model& target,
                                             Tensors& target_tensors, const Notify& notify,
                                             std::optional<DrafterFolder>* source) {
  if (options.draft_function) return nullptr;
  if (options.draft_tokens == 0) {
    if (options.draft != "auto" && options.draft != "none")
      notify(fmt::format("--draft {} is not used, since --draft-tokens is 0", options.draft));
    return nullptr;
  }
  std::optional<DrafterFolder> unasked;
  std::optional<DrafterFolder>& folder = source != nullptr ? *source : unasked;
  if (options.draft == "auto") return choose_draft_model(options, target, target_tensors, notify, folder);
  if (options.draft == "self") return copy_of(target, target_tensors, options);
  folder = find_drafter(options, target, target_tensors, notify);
  return folder ? folder->load(target, target_tensors, drafter_precision(options, target.backend()))
                : nullptr;
}

bool may_load_draft_model(const EngineOptions& options, const ModelConfig& target,
                          const std::function<const Tensors&()>& headers) {
  if (options.draft_function || options.draft_tokens == 0) return false;
  if (options.draft == "none" || options.draft == "lookup") return false;
  if (options.draft == "auto" && target.step_bytes() >= kLeastStepBytesOnCpu) return true;
  return (options.draft != "auto" && options.draft != "mtp") || may_find_drafter(options, target, headers());
}

std::unique_ptr<Drafter> make_drafter(const Model& target, const DraftModel* neural, bool with_lookup,
                                      const Limits& limits) {
  if (limits.drafts.max_nodes == 1) return nullptr;
  if (neural == nullptr) return std::make_unique<LookupDrafter>(target.backend());
  return neural->start(Arena(target.backend()), sizes_of(limits), with_lookup);
}

TreeShape static_tree(const TreeChoices& choices, std::optional<int> deepest) {
  if (!choices.empty() && !deepest)
    fail(
        "a static tree needs a trained drafter or a model; name one with --draft and allow it "
        "--draft-tokens, or leave the tree out");
  const TreeShape shape = shape_from_choices(choices);
  if (deepest && shape.depth > *deepest)
    fail("the static tree is {} deep, but the drafter's block gives {} drafts; make it shallower",
         shape.depth, *deepest);
  return shape;
}

std::string drafter_name(const DraftModel* neural, bool with_lookup) {
  return neural == nullptr ? "lookup" : neural->name() + (with_lookup ? "+lookup" : "");
}

}  // namespace forerun
