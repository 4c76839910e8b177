#include "engine/drafters.h"

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <span>

#include "base/fail.h"
#include "base/own_folder.h"
#include "draft/block_model.h"
#include "draft/eagle_model.h"
#include "draft/lookup_drafter.h"
#include "draft/model_drafter.h"
#include "draft/mtp_config.h"
#include "draft/tree_choices.h"
#include "engine/formats.h"
#include "engine/loading.h"
#include "engine/round.h"
#include "engine/sizing.h"
#include "io/fields.h"
#include "text/tokenizer.h"

namespace forerun {
namespace {

namespace fs = std::filesystem;

fs::path users_drafters() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  const fs::path root =
      cache != nullptr && *cache != 0 ? fs::path(cache) : fs::path(home != nullptr ? home : "") / ".cache";
  return root / "forerun/drafters";
}

std::optional<fs::path> find_trained(const std::string& fingerprint) {
  std::error_code absent;
  std::vector<fs::path> folders{users_drafters() / fingerprint};
  for (const fs::path& shipped : fs::directory_iterator(own_folder() / "drafters", absent)) {
    folders.push_back(shipped);
  }
  for (const fs::path& folder : folders) {
    if (!fs::exists(folder / "config.json", absent)) continue;
    const Json config = read_json(folder / "config.json");
    const std::optional<Fields> own = Fields(config, (folder / "config.json: ").string()).object("forerun");
    if (own && own->text("target") == fingerprint) return folder;
  }
  return std::nullopt;
}

// Returns whether there were two. Most drafters bring none.
bool compare_tokenizers(const ModelFiles& drafter, const EngineOptions& options) {
  if (!drafter.has("tokenizer.json") || options.draft == "auto") return false;
  const std::optional<Tokenizer> targets = Tokenizer::load(fetch(options.model, options, false));
  const std::optional<Tokenizer> own = targets ? Tokenizer::load(drafter) : std::nullopt;
  if (!own || !targets) return false;
  if (const auto difference = own->first_difference(*targets)) {
    fail(
        "the drafter's tokenizer differs from the model's, first at token {}, which is {} and not {}; use a "
        "drafter that was made for it",
        difference->id, quote(difference->own), quote(difference->other));
  }
  return true;
}

decltype(DrafterFolder::config) read_config(const fs::path& folder, const ModelConfig& target,
                                            bool same_tokens, const Notify& notify) {
  // Without tokenizers, the size is the only sign. A trained drafter's config may be of a sibling of the
  // model, whose table has other padding.
  const auto compare_sizes = [&](int own, int padding) {
    if (same_tokens || std::abs(own - target.vocabulary) <= padding) return;
    fail(
        "{} has {} tokens and the model {}, and no tokenizer.json shows that they mean the same; give both "
        "one, or use a drafter that was made for the model",
        folder.string(), own, target.vocabulary);
  };
  const ModelFiles files(folder);
  const std::string source = files.source("config.json");
  const Json json = files.json("config.json");
  const std::unique_ptr<Tensors> tensors = open_stored_tensors(folder, Role::kDrafter, {});
  const auto trained = [&](auto config) {
    constexpr int kMostPadding = 1024;
    compare_sizes(config.shape.vocabulary, kMostPadding);
    return config;
  };
  if (json.value("speculators_model_type", Json()) == "mtp")
    return trained(read_mtp_config(json, source, target));
  if (is_assistant(*tensors)) return trained(read_assistant_config(json, source, target));
  if (is_block_drafter(json, *tensors))
    return trained(read_block_config(json, source, *tensors, target, notify));
  if (is_eagle(*tensors) || Fields(json, "").find("speculators_model_type") != nullptr)
    return trained(read_eagle_config(json, source, *tensors, target, notify));
  if (!tensors->has("model.norm.weight"))
    fail(
        "{}: the weights are not those of an EAGLE, DFlash or DSpark drafter, nor of a model; name a folder "
        "that has such",
        folder.string());
  ModelConfig config = read_model_config(json, source);
  compare_sizes(config.vocabulary, 0);
  return config;
}

std::optional<DrafterFolder> find_mtp(const EngineOptions& options, const ModelConfig& target,
                                      const Tensors& tensors, const Notify& notify) {
  if (std::optional<OwnMtp> own = find_own_mtp(target, tensors))
    return DrafterFolder{fetch(options.model, options, true), own->config, own->prefix};
  if (options.draft == "mtp")
    fail("the model's files have no MTP layer; leave --draft out, or use a copy that has kept it");
  if (target.announces_mtp)
    notify("config.json announces an MTP layer, but the files lack it, so it cannot draft");
  return std::nullopt;
}

void narrow(ModelConfig& shape, std::optional<int> window) {
  for (LayerConfig& layer : shape.layers) {
    if (window && (layer.window == 0 || layer.window > *window)) layer.window = *window;
  }
}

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

bool is_trainable(const ModelConfig& config) {
  return !config.latent && config.expert_parameters() == 0 && config.recurrent_layers() == 0 && !config.wire;
}

// Below these sizes the weights are too little of a step's time: on a GPU, the kernels' latencies bound it.
// Against 8-bit weights, 4 bits save too little.
bool self_may_pay(const Model& target) {
  const int parts = target.ranks() != nullptr ? target.ranks()->layout().tp : 1;
  return !target.is_quantised() &&
         target.config().step_bytes() / parts >= (target.backend().traits().queued ? 5e9 : 5e8);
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
      const std::size_t bytes = self_drafter_bytes(target, precision);
      if (2 * bytes > target.free_memory())
        fail("its {} are more than half of the free memory; --draft self takes it anyway",
             format_bytes(static_cast<double>(bytes)));
      neural = copy_of(target, target_tensors, options);
    }
    if (neural && shortens_context(options, target, *neural))
      fail("its memory would shorten the context; lower --max-model-len to use it");
    if (neural && neural->name() == "self")
      notify(fmt::format("drafting with {} ({}), since it has no trained drafter{}", candidate,
                         format_bytes(static_cast<double>(neural->bytes())),
                         is_trainable(target.config()) ? "; `forerun train` makes a faster one" : ""));
    return neural;
  } catch (const Error& error) {
    notify(fmt::format("drafting with lookup alone, since {} does not fit: {}", candidate, error.what()));
    folder.reset();
    return nullptr;
  }
}

}  // namespace

std::string fingerprint_of(Tensors& tensors, int hidden) {
  const std::vector<float> scale = tensors.vector("model.norm.weight", hidden);
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const std::byte byte : std::as_bytes(std::span(scale)))
    hash = (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001b3;
  return fmt::format("{:016x}", hash);
}

std::unique_ptr<DraftModel> DrafterFolder::load(const Model& target, Tensors& target_tensors,
                                                Precision precision) const {
  const auto* whole = std::get_if<ModelConfig>(&config);
  if (!tensors)
    tensors = open_stored_tensors(
        path, whole != nullptr ? Role::kTarget : Role::kDrafter, [](const std::string&) {}, prefix);
  if (whole != nullptr) return make_model_drafter(target, *whole, *tensors, precision);
  if (const auto* assistant = std::get_if<AssistantConfig>(&config))
    return std::make_unique<AssistantModel>(target, *assistant, *tensors, precision);
  if (const auto* block = std::get_if<BlockConfig>(&config))
    return std::make_unique<BlockModel>(target, target_tensors, *block, *tensors, precision);
  return std::make_unique<EagleModel>(target, target_tensors, std::get<EagleConfig>(config), *tensors,
                                      precision);
}

std::optional<DrafterFolder> find_drafter(const EngineOptions& options, const Model& target,
                                          Tensors& target_tensors, const Notify& notify) {
  if (options.draft == "none" || options.draft == "lookup" || options.draft == "self") return std::nullopt;
  std::optional<fs::path> folder;
  if (options.draft == "auto") {
    folder = find_trained(fingerprint_of(target_tensors, target.config().hidden));
  } else if (options.draft != "mtp") {
    const ModelFiles files(fetch(options.draft, options, false));
    refuse_foreign_block_drafter(files.json("config.json"), files.source("config.json"));
    folder = fetch(options.draft, options, true, /*or_torch_archive=*/true);
  }
  std::optional<DrafterFolder> found =
      folder ? DrafterFolder{*folder} : find_mtp(options, target.config(), target_tensors, notify);
  if (found && folder)
    found->config = read_config(*folder, target.config(), compare_tokenizers(*folder, options), notify);
  if (!found) return std::nullopt;
  if (auto* eagle = std::get_if<EagleConfig>(&found->config))
    eagle->zeroes_first = eagle->mtp && options.mtp_zero_first;
  std::visit(
      [&](auto& config) {
        if constexpr (requires { config.shape; }) {
          narrow(config.shape, options.draft_window);
        } else {
          narrow(config, options.draft_window);
        }
      },
      found->config);
  return found;
}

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

std::unique_ptr<Drafter> make_drafter(const Model& target, const DraftModel* neural, bool with_lookup,
                                      const Limits& limits) {
  if (limits.drafts.max_nodes == 1) return nullptr;
  if (neural == nullptr) return std::make_unique<LookupDrafter>(target.backend());
  return neural->start(Arena(target.backend()), sizes_of(limits), with_lookup);
}

TreeShape static_tree(const TreeChoices& choices, const DraftModel* neural) {
  if (!choices.empty() && neural == nullptr)
    fail(
        "a static tree needs a trained drafter or a model; name one with --draft and allow it "
        "--draft-tokens, or leave the tree out");
  const TreeShape shape = shape_from_choices(choices);
  if (neural != nullptr && shape.depth > neural->deepest())
    fail("the static tree is {} deep, but the drafter's block gives {} drafts; make it shallower",
         shape.depth, neural->deepest());
  return shape;
}

std::string drafter_name(const DraftModel* neural, bool with_lookup) {
  return neural == nullptr ? "lookup" : neural->name() + (with_lookup ? "+lookup" : "");
}

}  // namespace forerun
