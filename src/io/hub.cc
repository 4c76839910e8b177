#include "io/hub.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <thread>
#include <vector>

#include "base/fail.h"
#include "io/gguf/file.h"
#include "io/gguf/names.h"
#include "io/hub_cache.h"
#include "io/hub_client.h"
#include "io/hub_names.h"
#include "io/hub_settings.h"
#include "io/safetensors.h"
#include "io/torch_archive.h"

namespace forerun {
namespace {

namespace fs = std::filesystem;
using Patience = HubClient::Patience;

constexpr const char* kConfigFile = "config.json";
constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr std::array kOptionalFiles = {"generation_config.json", kTokenizerFile, "tokenizer_config.json",
                                       "special_tokens_map.json", "chat_template.jinja"};
constexpr std::chrono::milliseconds kLockPoll{50};

// Brings one revision of one model into the cache.
//
// Optional files are linked first, then config.json, then the weights. So a download that was cut short
// lacks a file that is required, and cannot pass for that of a model with fewer optional files.
class Resolver {
 public:
  Resolver(const HubId& id, const HubSettings& settings, const HubRequest& request)
      : id_(id), settings_(settings), request_(request), cache_(settings.cache, id.repo) {}

  fs::path resolve() {
    const std::optional<std::string> commit = cache_.commit_of(id_.revision);
    const std::string missing = commit ? first_missing(*commit) : kConfigFile;
    if (commit && missing.empty()) {
      if (!settings_.offline) top_up(*commit);
      return cache_.snapshot(*commit);
    }
    require_network(missing);
    return cache_.snapshot(download());
  }

  fs::path resolve_files(const std::vector<std::string>& names) {
    std::string commit = cache_.commit_of(id_.revision).value_or("");
    for (const std::string& name : names) {
      if (!commit.empty() && cache_.has(commit, name)) continue;
      require_network(name);
      const std::optional<HubFile> file = client().look_up(commit.empty() ? id_.revision : commit, name);
      if (!file)
        fail("{} is not a folder, and {} has no {} for it at revision {}; name a repository that has one",
             id_.repo, settings_.endpoint, name, id_.revision);
      fetch({*file});
      if (commit.empty()) cache_.set_ref(id_.revision, commit = file->commit);
    }
    return cache_.snapshot(commit);
  }

  fs::path resolve_gguf() {
    if (const std::optional<std::string> commit = cache_.commit_of(id_.revision)) {
      const std::vector<std::string> found =
          gguf::with_quant(gguf::models_among(cache_.files(*commit)), id_.quant);
      if (found.size() == 1 && missing_parts(*commit, found[0]).empty())
        return cache_.snapshot(*commit) / found[0];
      if (found.size() > 1 && settings_.offline) refuse_quant(found, found.size());
    }
    require_network(fmt::format("the whole {} file", id_.quant));
    const auto [commit, files] = client().list(id_.revision);
    const std::vector<std::string> models = gguf::models_among(files);
    const std::vector<std::string> found = gguf::with_quant(models, id_.quant);
    if (found.size() != 1) refuse_quant(models, found.size());
    std::vector<HubFile> parts;
    for (const std::string& name : missing_parts(commit, found[0])) {
      const std::optional<HubFile> part = look_up(commit, name, Patience::kFull);
      if (!part) fail("{} lacks {}; choose another revision or quantisation", id_.repo, name);
      parts.push_back(*part);
    }
    fetch(parts);
    cache_.set_ref(id_.revision, commit);
    return cache_.snapshot(commit) / found[0];
  }

 private:
  void require_network(const std::string& missing) const {
    if (!settings_.offline) return;
    fail(
        "{} is not a folder, and the cache {} lacks {} of its revision {}; unset HF_HUB_OFFLINE and "
        "TRANSFORMERS_OFFLINE to download it",
        id_.repo, settings_.cache.string(), missing, id_.revision);
  }

  [[noreturn]] void refuse_quant(const std::vector<std::string>& models, std::size_t matches) const {
    if (models.empty()) fail("{} has no GGUF model; leave :{} out", id_.repo, id_.quant);
    std::vector<std::string> quants = models;
    for (std::string& quant : quants) quant = gguf::quant_of(quant, models);
    fail("{} has {} GGUF file for :{}; choose one of these: {}", id_.repo,
         matches == 0 ? "no" : "more than one", id_.quant, fmt::join(quants, ", "));
  }

  std::vector<std::string> missing_parts(const std::string& commit, const std::string& model) const {
    std::vector<std::string> names = gguf::parts_of(model);
    std::erase_if(names, [&](const std::string& name) { return cache_.has(commit, name); });
    return names;
  }

  bool is_settled(const std::string& commit, const std::string& name) const {
    return cache_.has(commit, name) || cache_.known_absent(commit, name);
  }

  std::vector<std::string> missing_weights(const std::string& commit) const {
    std::vector<std::string> names;
    if (cache_.has(commit, kShardIndexFile)) {
      for (const auto& [shard, tensors] : read_shard_index(cache_.snapshot(commit) / kShardIndexFile)) {
        names.push_back(shard);
      }
    } else if (!request_.or_torch_archive || !cache_.has(commit, kTorchArchiveFile)) {
      names.emplace_back(kWeightsFile);
    }
    std::erase_if(names, [&](const std::string& name) { return cache_.has(commit, name); });
    return names;
  }

  // A file that the request cannot do without, or empty.
  std::string first_missing(const std::string& commit) const {
    if (!cache_.has(commit, kConfigFile)) return kConfigFile;
    if (!request_.weights && is_settled(commit, kTokenizerFile)) return "";
    // Many programs fetch config.json alone. Beside weights, no tokenizer means a drafter.
    const std::vector<std::string> weights = missing_weights(commit);
    if (weights.empty()) return "";
    return request_.weights ? weights.front() : kTokenizerFile;
  }

  // Returns the commit.
  std::string download() {
    const std::optional<HubFile> config = client().look_up(id_.revision, kConfigFile);
    if (!config) {
      fail(
          "{} is not a folder, and {} has no config.json for it at revision {}; name a model in Hugging Face "
          "format, or for GGUF add the quantisation, as in {}:Q4_K_M",
          id_.repo, settings_.endpoint, id_.revision, id_.repo);
    }
    const std::string& commit = config->commit;
    std::vector<HubFile> files = look_up_optional(commit, Patience::kFull);
    if (!cache_.has(commit, kConfigFile)) files.push_back(*config);
    fetch(files);
    if (request_.weights) download_weights(commit);
    cache_.set_ref(id_.revision, commit);
    return commit;
  }

  void download_weights(const std::string& commit) {
    if (missing_weights(commit).empty()) return;
    if (!cache_.has(commit, kShardIndexFile)) {
      if (const auto index = look_up(commit, kShardIndexFile, Patience::kFull)) fetch({*index});
    }
    for (const std::string& name : missing_weights(commit)) {
      if (const auto file = look_up(commit, name, Patience::kFull)) {
        fetch({*file});
      } else if (cache_.has(commit, kShardIndexFile)) {
        fail("{} lacks {}, which its {} names; choose another revision", id_.repo, name, kShardIndexFile);
      } else if (request_.or_torch_archive) {
        const auto archive = look_up(commit, kTorchArchiveFile, Patience::kFull);
        if (!archive)
          fail("{} has no {} or {}; choose a repository with weights", id_.repo, kWeightsFile,
               kTorchArchiveFile);
        fetch({*archive});
      } else {
        fail(
            "{0} has no {1} or {2}; choose a repository with safetensors weights, or for GGUF add the "
            "quantisation, as in {0}:Q4_K_M",
            id_.repo, kWeightsFile, kShardIndexFile);
      }
    }
  }

  // huggingface_hub leaves no mark for a file that nobody asked for, so only the hub knows if it exists.
  void top_up(const std::string& commit) {
    std::vector<HubFile> files;
    try {
      files = look_up_optional(commit, Patience::kBrief);
    } catch (const Error&) {
      return;  // a cached model opens without a network or a token
    }
    try {
      fetch(files);
    } catch (const Error& error) {
      fail("{}; or set HF_HUB_OFFLINE=1 to use the cached part of {}", error.what(), id_.repo);
    }
  }

  std::vector<HubFile> look_up_optional(const std::string& commit, Patience patience) {
    std::vector<HubFile> files;
    for (const char* name : kOptionalFiles) {
      if (is_settled(commit, name)) continue;
      if (auto file = look_up(commit, name, patience)) files.push_back(std::move(*file));
    }
    return files;
  }

  std::optional<HubFile> look_up(const std::string& commit, const std::string& name, Patience patience) {
    std::optional<HubFile> file = client().look_up(commit, name, patience);
    if (!file) cache_.mark_absent(commit, name);
    return file;
  }

  // Links none until all have arrived: config.json may be in the snapshot already.
  void fetch(const std::vector<HubFile>& files) {
    for (const HubFile& file : files) fetch_blob(file);
    for (const HubFile& file : files) cache_.link(file);
  }

  void fetch_blob(const HubFile& file) {
    if (cache_.has_blob(file)) return;
    const auto report = [&](std::uint64_t done) {
      if (request_.on_progress) request_.on_progress({file.name, std::min(done, file.size), file.size});
    };
    for (std::uint64_t seen = 0;; std::this_thread::sleep_for(kLockPoll)) {
      if (const std::optional<Descriptor> lock = cache_.try_lock(file)) {
        if (cache_.has_blob(file)) return report(file.size);
        const PartialBlob blob = cache_.open_partial(file);
        client().download(file, blob, report);
        return blob.finish();
      }
      seen = std::max(seen, cache_.partial_size(file));  // the progress of whoever holds the lock
      report(seen);
    }
  }

  // A cached model does not pay for starting TLS.
  HubClient& client() { return client_ ? *client_ : client_.emplace(settings_, id_); }

  const HubId& id_;
  const HubSettings& settings_;
  const HubRequest& request_;
  HubCache cache_;
  std::optional<HubClient> client_;
};

// Other weights outrank GGUF files, and those of models their drafters'.
fs::path model_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename().string());
    if (names.back().ends_with(".safetensors") || names.back() == kTorchArchiveFile) return folder;
  }
  std::vector<std::string> models = gguf::models_among(names);
  if (models.empty()) return folder;
  const auto is_drafter = [](const std::string& name) { return !gguf::drafter_kind(name).empty(); };
  if (!std::ranges::all_of(models, is_drafter)) std::erase_if(models, is_drafter);
  if (models.size() > 1)
    fail("{} holds several GGUF models; name one of these files: {}", folder.string(),
         fmt::join(models, ", "));
  if (!is_present(folder / models[0]))
    fail("{} is missing; download all parts", (folder / models[0]).string());
  return folder / models[0];
}

}  // namespace

fs::path resolve_files(const std::string& name, const std::vector<std::string>& files,
                       const HubRequest& request) {
  std::error_code error;
  if (fs::is_directory(name, error)) return name;
  const std::optional<HubId> id = parse_hub_id(name);
  if (!id || fs::exists(name, error))
    fail("\"{}\" is not a folder; name the one that holds {}, or a hub id as owner/name", name,
         files.front());
  return Resolver(*id, read_hub_settings(), request).resolve_files(files);
}

fs::path resolve_model(const std::string& model, const HubRequest& request) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) return model_in(model);
  if (gguf::is_file(model)) return model;
  if (fs::exists(status)) {
    fail(
        "{} is a file, but not in GGUF; name the folder that holds the model's config.json and safetensors "
        "weights",
        model);
  }
  const std::optional<HubId> id = parse_hub_id(model);
  if (!id || model.ends_with(".gguf") || model.ends_with(".safetensors")) {
    fail(
        "cannot open the model \"{}\": {}; name a folder, or a hub id as owner/name or owner/name@revision, "
        "or a GGUF file by its path or as owner/name:Q4_K_M",
        model, error.message());
  }
  const HubSettings settings = read_hub_settings();
  Resolver resolver(*id, settings, request);
  return id->quant.empty() ? resolver.resolve() : resolver.resolve_gguf();
}

}  // namespace forerun
