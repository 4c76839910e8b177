#include "engine/drafters.h"

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <span>

#include "base/fail.h"
#include "draft/lookup_drafter.h"
#include "draft/tree_choices.h"
#include "engine/loading.h"
#include "engine/round.h"
#include "engine/sizing.h"
#include "io/fields.h"
#include "text/tokenizer.h"

namespace forerun {
namespace {

namespace fs = std::filesystem;

// FNV-1a over the final norm, which training changes and adapters leave alone. The trainer computes the same.
std::string fingerprint_of(Tensors& tensors, int hidden) {
  const std::vector<float> scale = tensors.vector("model.norm.weight", hidden);
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const std::byte byte : std::as_bytes(std::span(scale)))
    hash = (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001b3;
  return fmt::format("{:016x}", hash);
}

fs::path users_drafters() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  const fs::path root =
      cache != nullptr && *cache != 0 ? fs::path(cache) : fs::path(home != nullptr ? home : "") / ".cache";
  return root / "forerun/drafters";
}

std::optional<fs::path> find_drafter(const std::string& fingerprint) {
  std::error_code absent;
  std::vector<fs::path> folders{users_drafters() / fingerprint};
  for (const fs::path& shipped : fs::directory_iterator(
           fs::read_symlink("/proc/self/exe", absent).parent_path() / "drafters", absent)) {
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

// Most drafters bring none.
void compare_tokenizers(const fs::path& drafter, const EngineOptions& options) {
  if (!is_present(drafter / "tokenizer.json") || options.draft == "auto") return;
  const fs::path targets = fetch(options.model, options, false) / "tokenizer.json";
  if (!is_present(targets)) return;
  if (const std::optional<Token> id =
          Tokenizer(drafter / "tokenizer.json").first_difference(Tokenizer(targets))) {
    fail(
        "the drafter's tokenizer differs from the model's, first at token {}; use a drafter that was made "
        "for it",
        *id);
  }
}

}  // namespace

std::unique_ptr<EagleModel> DrafterFolder::load(const Model& target, Tensors& target_tensors,
                                                const EagleConfig& wiring) const {
  return std::make_unique<EagleModel>(target, target_tensors, wiring,
                                      *open_stored_tensors(path, Role::kDrafter, {}));
}

std::optional<DrafterFolder> find_trained_drafter(const EngineOptions& options, const Model& target,
                                                  Tensors& target_tensors, const Notify& notify) {
  if (options.draft == "none" || options.draft == "lookup" || options.draft_tokens == 0) return std::nullopt;
  const std::optional<fs::path> folder =
      options.draft == "auto" ? find_drafter(fingerprint_of(target_tensors, target.config().hidden))
                              : fetch(options.draft, options, true, /*or_torch_archive=*/true);
  if (!folder) return std::nullopt;
  compare_tokenizers(*folder, options);
  const fs::path config = *folder / "config.json";
  const Json json = read_json(config);
  return DrafterFolder{
      *folder, read_eagle_config(json, config.string(), *open_stored_tensors(*folder, Role::kDrafter, {}),
                                 target.config(), notify)};
}

std::unique_ptr<EagleModel> load_trained_drafter(const EngineOptions& options, const Model& target,
                                                 Tensors& target_tensors, const Notify& notify) {
  try {
    const std::optional<DrafterFolder> folder = find_trained_drafter(options, target, target_tensors, notify);
    if (!folder) return nullptr;
    std::unique_ptr<EagleModel> trained = folder->load(target, target_tensors, folder->config);
    const int wanted = options.max_model_len.value_or(target.config().max_length);
    if (options.draft == "auto" && !options.kv_cache_tokens &&
        choose_limits(target, trained.get(), options, [](auto&) {}).max_length < wanted) {
      fail("its memory would shorten the context; lower --max-model-len to use it");
    }
    return trained;
  } catch (const Error& error) {
    if (options.draft != "auto") throw;
    notify(
        fmt::format("drafting with lookup alone, since the trained drafter for this model does not fit: {}",
                    error.what()));
    return nullptr;
  }
}

std::unique_ptr<Drafter> make_drafter(const Model& target, const EagleModel* trained, bool with_lookup,
                                      const Limits& limits) {
  if (limits.drafts.max_nodes == 1) return nullptr;
  if (trained == nullptr) return std::make_unique<LookupDrafter>(target.backend());
  return std::make_unique<EagleDrafter>(*trained, sizes_of(limits), with_lookup);
}

TreeShape static_tree(const TreeChoices& choices, const EagleModel* trained) {
  if (!choices.empty() && trained == nullptr)
    fail(
        "a static tree needs a trained drafter; name one with --draft and allow it --draft-tokens, or leave "
        "the tree out");
  return shape_from_choices(choices);
}

std::string drafter_name(const EagleModel* trained, bool with_lookup) {
  if (trained == nullptr) return "lookup";
  return fmt::format("{}eagle{}{}", trained->config().is_parallel() ? "p-" : "", trained->config().version,
                     with_lookup ? "+lookup" : "");
}

}  // namespace forerun
