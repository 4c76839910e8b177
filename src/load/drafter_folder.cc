#include "load/drafter_folder.h"

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <span>

#include "base/fail.h"
#include "base/own_folder.h"
#include "draft/block_model.h"
#include "draft/eagle_model.h"
#include "draft/model_drafter.h"
#include "draft/mtp_config.h"
#include "io/fields.h"
#include "load/options.h"
#include "models/registry.h"
#include "text/tokenizer.h"

namespace forerun {
namespace {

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
  for (const fs::path& shipped : fs::directory_iterator(own_folder() / "drafters", absent))
    folders.push_back(shipped);
  for (const fs::path& folder : folders) {
    if (!fs::exists(folder / "config.json", absent)) continue;
    const Json config = read_json(folder / "config.json");
    const std::optional<Fields> own = Fields(config, (folder / "config.json: ").string()).object("forerun");
    if (own && own->text("target") == fingerprint) return folder;
  }
  return std::nullopt;
}

// Finding a model's trained drafter needs its weights, but the hidden size alone may rule out every drafter.
bool has_trained_of_width(int hidden) {
  std::error_code absent;
  for (const fs::path& parent : {users_drafters(), own_folder() / "drafters"}) {
    for (const fs::path& folder : fs::directory_iterator(parent, absent)) {
      if (!fs::exists(folder / "config.json", absent)) continue;
      const Json config = try_parse_json(read_file(folder / "config.json"));
      const Json::json_pointer width("/transformer_layer_config/hidden_size");  // set by `forerun train`
      if (!config.contains(width) || config[width] == hidden ||
          config.value("target_hidden_size", Json()) == hidden)
        return true;
    }
  }
  return false;
}

// Checks the drafter's config and tokenizer. Returns whether it has a tokenizer that matched the target's.
bool check_configs(const ModelFiles& drafter, const EngineOptions& options) {
  refuse_foreign_block_drafter(drafter.json("config.json"), drafter.source("config.json"));
  if (!Tokenizer::file_among(drafter) || options.draft == "auto") return false;
  const std::optional<Tokenizer> targets = Tokenizer::load(fs::path(options.model));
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

DrafterFolder read_folder(const fs::path& folder, const DecoderSpec& target, bool same_tokens,
                          const Notify& notify) {
  // Without tokenizers, only the vocabulary sizes can be compared. A trained drafter's config may come from a
  // sibling of the model, whose vocabulary is padded differently.
  const auto compare_sizes = [&](int own, int padding) {
    if (same_tokens || std::abs(own - target.config.vocabulary) <= padding) return;
    fail(
        "{} has {} tokens and the model {}, and no tokenizer.json shows that they mean the same; give both "
        "one, or use a drafter that was made for the model",
        folder.string(), own, target.config.vocabulary);
  };
  const ModelFiles files(folder);
  const std::string source = files.source("config.json");
  const Json json = files.json("config.json");
  const std::unique_ptr<Tensors> tensors = open_stored_tensors(folder, Role::kDrafter, {});
  const auto trained = [&](auto config) {
    constexpr int kMostPadding = 1024;
    compare_sizes(config.shape.vocabulary, kMostPadding);
    return DrafterFolder{folder, std::move(config)};
  };
  if (json.value("speculators_model_type", Json()) == "mtp")
    return trained(read_mtp_config(json, source, *tensors, target));
  if (has_own_dspark(*tensors))
    return {folder, read_own_dspark_config(json, source, *tensors, target.config), kMtpPrefix};
  if (is_assistant(*tensors)) return trained(read_assistant_config(json, source, target.info()));
  if (is_block_drafter(json, *tensors))
    return trained(read_block_config(json, source, *tensors, target.config, notify));
  if (is_eagle(*tensors) || Fields(json, "").find("speculators_model_type") != nullptr)
    return trained(read_eagle_config(json, source, *tensors, target.config, notify));
  if (const std::optional<OwnMtp> own = find_own_mtp(target, *tensors);
      own && !tensors->has_any("model.layers.0."))
    return {folder, own->config, own->prefix};
  if (!tensors->has_any("model.layers.0."))
    fail(
        "{}: the weights are not those of an EAGLE, DFlash or DSpark drafter, an MTP layer or an assistant, "
        "nor of a model; name a folder that has such",
        folder.string());
  DecoderSpec spec = read_decoder_spec(json, source);
  compare_sizes(spec.config.vocabulary, 0);
  return {folder, std::move(spec)};
}

std::optional<DrafterFolder> find_mtp(const EngineOptions& options, const DecoderSpec& target,
                                      const Tensors& tensors, const Notify& notify) {
  if (has_own_dspark(tensors)) {
    const ModelFiles files(options.model);
    return DrafterFolder{options.model,
                         read_own_dspark_config(files.json("config.json"), files.source("config.json"),
                                                tensors, target.config),
                         kMtpPrefix, true};
  }
  if (std::optional<OwnMtp> own = find_own_mtp(target, tensors))
    return DrafterFolder{options.model, own->config, own->prefix, true};
  if (options.draft == "mtp")
    fail("the model's files have no MTP layer; leave --draft out, or use a copy that has kept it");
  if (target.config.announces_mtp)
    notify("config.json announces an MTP layer, but the files lack it, so it cannot draft");
  return std::nullopt;
}

}  // namespace

void check_drafter(Source& drafter, const EngineOptions& options, const DecoderSpec& target) {
  const bool same_tokens = check_configs(drafter.configs(), options);
  read_folder(drafter.headers(), target, same_tokens, [](const std::string&) {});
}

bool may_find_drafter(const EngineOptions& options, const DecoderSpec& target, const Tensors& tensors) {
  return has_own_dspark(tensors) || find_mtp(options, target, tensors, [](const std::string&) {}) ||
         has_trained_of_width(target.config.hidden);
}

std::string fingerprint_of(Tensors& tensors, const DecoderConfig& model) {
  const std::vector<float> scale =
      model.has_final_norm
          ? tensors.vector("model.norm.weight", model.hidden)
          : tensors.vector("model.hyper_connection_mixer.hc_norm.weight", model.residual_width());
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const std::byte byte : std::as_bytes(std::span(scale)))
    hash = (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001b3;
  return fmt::format("{:016x}", hash);
}

std::unique_ptr<DraftModel> DrafterFolder::load(const Model& target, Tensors& target_tensors,
                                                const DraftOptions& options) const {
  const auto* whole = std::get_if<DecoderSpec>(&config);
  if (!tensors)
    tensors = open_stored_tensors(
        path, whole != nullptr ? Role::kTarget : Role::kDrafter, [](const std::string&) {}, prefix);
  if (whole != nullptr) return make_model_drafter(target, *whole, *tensors, options);
  if (const auto* assistant = std::get_if<AssistantConfig>(&config))
    return std::make_unique<AssistantModel>(target, *assistant, *tensors, options);
  if (const auto* block = std::get_if<BlockConfig>(&config))
    return std::make_unique<BlockModel>(target, target_tensors, *block, *tensors, options);
  return std::make_unique<EagleModel>(target, target_tensors, std::get<EagleConfig>(config), *tensors,
                                      options);
}

std::optional<DrafterFolder> find_drafter(const EngineOptions& options, const Model& target,
                                          Tensors& target_tensors, const Notify& notify) {
  if (options.draft == "none" || options.draft == "lookup" || options.draft == "self") return std::nullopt;
  std::optional<fs::path> path;
  if (options.draft == "auto") path = find_trained(fingerprint_of(target_tensors, target.info()));
  if (names_drafter_files(options.draft)) path = options.draft;
  std::optional<DrafterFolder> found =
      path ? read_folder(*path, target.spec(), check_configs(*path, options), notify)
           : find_mtp(options, target.spec(), target_tensors, notify);
  if (auto* eagle = found ? std::get_if<EagleConfig>(&found->config) : nullptr)
    eagle->zeroes_first = eagle->mtp && options.mtp_zero_first;
  return found;
}

}  // namespace forerun
