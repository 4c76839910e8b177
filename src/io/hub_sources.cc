#include "io/hub_sources.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/fail.h"
#include "io/files.h"
#include "io/gguf/names.h"
#include "io/hub_headers.h"
#include "io/hub_repo.h"
#include "io/safetensors.h"
#include "io/sentence_modules.h"
#include "io/torch_archive.h"

namespace forerun {
namespace {

constexpr const char* kConfigFile = "config.json";
constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr std::array kOptionalFiles = {
    "generation_config.json", kTokenizerFile,   "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja",    "tiktoken.model", "hf_quant_config.json",  kModulesFile};

// The download stages that all hub sources share.
class HubSource : public Source, protected HubRepo::RequiredFiles {
 public:
  HubSource(HubRepo& repo, bool with_weights)
      : repo_(repo), cache_(repo.cache()), with_weights_(with_weights) {}

  std::string commit() final { return repo_.commit(*this); }
  bool is_complete() final { return first_missing(commit()).empty(); }

  fs::path configs() override { return cache_.snapshot(commit_with_configs()); }

  fs::path headers() final {
    const std::string commit = commit_with_configs();
    if (!preview_ || preview_->commit() != commit) {
      std::vector<HubFile> missing;
      for (HubFile& file : look_up_weights(commit)) {
        // An update often reuses the cached blob, so link it. A torch archive has no header, so fetch it all.
        if (cache_.has_blob(file) || file.name == kTorchArchiveFile) {
          repo_.fetch({file});
        } else {
          missing.push_back(std::move(file));
        }
      }
      if (missing.empty()) return path_in(cache_.snapshot(commit), commit);
      preview_.emplace(repo_, commit, missing);
    }
    return path_in(preview_->folder(), commit);
  }

  fs::path complete() final {
    if (!with_weights_) {
      fs::path path = configs();
      repo_.note_complete(false);
      return path;
    }
    preview_.reset();
    const std::string commit = commit_with_configs();
    for (const HubFile& file : look_up_weights(commit)) repo_.fetch({file});
    repo_.note_complete(true);
    return path_in(cache_.snapshot(commit), commit);
  }

 protected:
  virtual void fetch_configs(const std::string& commit) = 0;
  // The weight files that the snapshot lacks. Throws if the commit does not have them all.
  virtual std::vector<HubFile> look_up_weights(const std::string& commit) = 0;
  virtual fs::path path_in(const fs::path& folder, const std::string& /*commit*/) { return folder; }

  std::vector<std::string> missing_among(const std::string& commit, std::vector<std::string> names) const {
    std::erase_if(names, [&](const std::string& name) { return cache_.has(commit, name); });
    return names;
  }

  HubRepo& repo_;
  const HubCache& cache_;
  bool with_weights_;

 private:
  std::string commit_with_configs() {
    std::string chosen = commit();
    repo_.require_reachable(first_missing(chosen));
    fetch_configs(chosen);
    return chosen;
  }

  std::optional<HeaderPreview> preview_;
};

// Optional files are linked first, then config.json, then the weights. So an interrupted download always
// lacks a required file, and cannot be mistaken for a complete model with fewer optional files.
class SafetensorsSource final : public HubSource {
 public:
  SafetensorsSource(HubRepo& repo, Hub::Weights weights)
      : HubSource(repo, weights != Hub::Weights::kNone),
        or_torch_archive_(weights == Hub::Weights::kOrTorchArchive) {}

 private:
  std::string first_missing(const std::string& commit) const override {
    if (!cache_.has(commit, kConfigFile)) return kConfigFile;
    if (!with_weights_ && is_known(commit, kTokenizerFile)) return "";
    // Other programs often cache config.json alone. A snapshot with weights but no tokenizer is a drafter.
    const std::vector<std::string> weights = missing_weights(commit);
    if (weights.empty()) return "";
    return with_weights_ ? weights.front() : kTokenizerFile;
  }
  std::string cached_file(const std::string&) const override { return kConfigFile; }
  std::string ask_for_commit() override { return look_up_config(repo_.id().revision).commit; }

  void fetch_configs(const std::string& commit) override {
    fetch_with_config(commit, {kOptionalFiles.begin(), kOptionalFiles.end()});
    if (cache_.has(commit, kModulesFile))
      fetch_with_config(commit, files_of_sentence_modules(cache_.snapshot(commit)));
    // The config is not parsed here, since its reader reports a malformed one.
    if (read_file(cache_.snapshot(commit) / kConfigFile).find("\"vision_config\"") != std::string::npos)
      fetch_with_config(commit, {"chat_template.json", "preprocessor_config.json", "processor_config.json"});
  }

  // Fetches those of the optional files that exist and are not cached, and then config.json.
  void fetch_with_config(const std::string& commit, std::vector<std::string> unknown) {
    std::erase_if(unknown, [&](const std::string& name) { return is_known(commit, name); });
    if (first_missing(commit).empty()) return fetch_optional_files(unknown);
    const std::optional<HubFile> config =
        cache_.has(commit, kConfigFile) ? std::nullopt : std::optional(look_up_config(commit));
    std::vector<HubFile> files;
    for (const std::string& name : unknown) {
      if (auto file = repo_.look_up(commit, name)) files.push_back(std::move(*file));
    }
    if (config) files.push_back(*config);
    repo_.fetch(files);
  }

  std::vector<HubFile> look_up_weights(const std::string& commit) override {
    if (missing_weights(commit).empty()) return {};
    if (!cache_.has(commit, kShardIndexFile)) {
      if (const auto index = repo_.look_up(commit, kShardIndexFile)) repo_.fetch({*index});
    }
    const std::string& repo = repo_.id().repo;
    std::vector<HubFile> files;
    for (const std::string& name : missing_weights(commit)) {
      if (const auto file = repo_.look_up(commit, name)) {
        files.push_back(*file);
      } else if (cache_.has(commit, kShardIndexFile)) {
        fail("{} lacks {}, which its {} names; choose another revision", repo, name, kShardIndexFile);
      } else if (or_torch_archive_) {
        const auto archive = repo_.look_up(commit, kTorchArchiveFile);
        if (!archive)
          fail("{} has no {} or {}; choose a repository with weights", repo, kWeightsFile, kTorchArchiveFile);
        files.push_back(*archive);
      } else {
        fail(
            "{0} has no {1} or {2}; choose a repository with safetensors weights, or for GGUF add the "
            "quantisation, as in {0}:Q4_K_M",
            repo, kWeightsFile, kShardIndexFile);
      }
    }
    return files;
  }

  HubFile look_up_config(const std::string& revision) {
    if (std::optional<HubFile> config = repo_.look_up(revision, kConfigFile)) return *config;
    fail(
        "{0} is not a folder, and {1} has no config.json for it at revision {2}; name a model in "
        "Hugging Face format, or for GGUF add the quantisation, as in {0}:Q4_K_M",
        repo_.id().repo, repo_.settings().endpoint, repo_.id().revision);
  }

  // Fetches optional files that the cache has no record of. huggingface_hub records only those asked for.
  void fetch_optional_files(const std::vector<std::string>& unknown) {
    try {
      repo_.fetch(repo_.look_up_briefly(unknown));
    } catch (const Error& error) {
      fail("{}; or set HF_HUB_OFFLINE=1 to use the cached part of {}", error.what(), repo_.id().repo);
    }
  }

  bool is_known(const std::string& commit, const std::string& name) const {
    return cache_.has(commit, name) || cache_.known_absent(commit, name);
  }

  std::vector<std::string> missing_weights(const std::string& commit) const {
    std::vector<std::string> names;
    if (cache_.has(commit, kShardIndexFile)) {
      for (const auto& [shard, tensors] : read_shard_index(cache_.snapshot(commit) / kShardIndexFile)) {
        names.push_back(shard);
      }
    } else if (!or_torch_archive_ || !cache_.has(commit, kTorchArchiveFile)) {
      names.emplace_back(kWeightsFile);
    }
    return missing_among(commit, std::move(names));
  }

  bool or_torch_archive_;
};

class GgufSource final : public HubSource {
 public:
  GgufSource(HubRepo& repo, std::string quant, bool with_weights)
      : HubSource(repo, with_weights), quant_(std::move(quant)) {}

  fs::path configs() override { return headers(); }

  // The cache records a commit without any mmproj file, so that later starts need not list it.
  Neighbours neighbours() override {
    constexpr const char* kAnyMmproj = "mmproj";
    const std::string own = commit();
    if (cache_.known_absent(own, kAnyMmproj)) return {};
    std::vector<std::string> cached = cache_.files(own);
    std::erase_if(cached, [&](const std::string& name) { return !cache_.has(own, name); });
    const std::optional<std::vector<std::string>> listed = repo_.list_briefly();
    if (listed && gguf::mmprojs_among(*listed).empty()) cache_.mark_absent(own, kAnyMmproj);
    return {listed.value_or(cached), {cached.begin(), cached.end()}, listed.has_value()};
  }

  fs::path neighbour_header(const std::string& name) override {
    const std::string own = commit();
    const std::vector<std::string> missing = missing_among(own, gguf::parts_of(name));
    if (missing.empty() || repo_.settings().offline) return cache_.snapshot(own) / name;
    const auto preview = previews_.try_emplace({own, name}, repo_, own, look_up_parts(own, name)).first;
    return preview->second.folder() / name;
  }

  fs::path neighbour(const std::string& name) override {
    const std::string own = commit();
    repo_.fetch(look_up_parts(own, name));
    return cache_.snapshot(own) / name;
  }

 private:
  std::string first_missing(const std::string& commit) const override {
    return cached_file(commit).empty() ? fmt::format("the whole {} file", quant_) : "";
  }

  // The model's first part, or empty unless all of its parts are cached.
  std::string cached_file(const std::string& commit) const override {
    const std::vector<std::string> found = gguf::with_quant(gguf::models_among(cache_.files(commit)), quant_);
    if (found.size() > 1 && repo_.settings().offline) refuse_quant(found, found.size());
    return found.size() == 1 && missing_among(commit, gguf::parts_of(found[0])).empty() ? found[0] : "";
  }

  std::string ask_for_commit() override { return repo_.list(repo_.id().revision).commit; }
  void fetch_configs(const std::string&) override {}

  std::vector<HubFile> look_up_weights(const std::string& commit) override {
    return look_up_parts(commit, first_part(commit));
  }

  // The parts of one GGUF file that the snapshot lacks.
  std::vector<HubFile> look_up_parts(const std::string& commit, const std::string& first) {
    std::vector<HubFile> parts;
    for (const std::string& name : missing_among(commit, gguf::parts_of(first))) {
      const std::optional<HubFile> part = repo_.look_up(commit, name);
      if (!part) fail("{} lacks {}; choose another revision or quantisation", repo_.id().repo, name);
      parts.push_back(*part);
    }
    return parts;
  }

  fs::path path_in(const fs::path& folder, const std::string& commit) override {
    return folder / first_part(commit);
  }

  std::string first_part(const std::string& commit) {
    if (std::string cached = cached_file(commit); !cached.empty()) return cached;
    const std::vector<std::string> models = gguf::models_among(repo_.list(commit).files);
    const std::vector<std::string> found = gguf::with_quant(models, quant_);
    if (found.size() != 1) refuse_quant(models, found.size());
    return found[0];
  }

  [[noreturn]] void refuse_quant(const std::vector<std::string>& models, std::size_t matches) const {
    if (models.empty()) fail("{} has no GGUF model; leave :{} out", repo_.id().repo, quant_);
    std::vector<std::string> quants = models;
    for (std::string& quant : quants) quant = gguf::quant_of(quant, models);
    fail("{} has {} GGUF file for :{}; choose one of these: {}", repo_.id().repo,
         matches == 0 ? "no" : "more than one", quant_, fmt::join(quants, ", "));
  }

  std::string quant_;
  std::map<std::pair<std::string, std::string>, HeaderPreview> previews_;  // by commit and name
};

class NamedFilesSource final : public HubSource {
 public:
  NamedFilesSource(HubRepo& repo, std::string config, std::string weights)
      : HubSource(repo, true), config_(std::move(config)), weights_(std::move(weights)) {}

 private:
  std::string first_missing(const std::string& commit) const override {
    const std::vector<std::string> missing = missing_among(commit, {config_, weights_});
    return missing.empty() ? "" : missing.front();
  }
  std::string cached_file(const std::string&) const override { return config_; }
  std::string ask_for_commit() override { return look_up(repo_.id().revision, config_).commit; }

  void fetch_configs(const std::string& commit) override {
    if (!cache_.has(commit, config_)) repo_.fetch({look_up(commit, config_)});
  }
  std::vector<HubFile> look_up_weights(const std::string& commit) override {
    if (cache_.has(commit, weights_)) return {};
    return {look_up(commit, weights_)};
  }

  HubFile look_up(const std::string& revision, const std::string& name) {
    if (std::optional<HubFile> file = repo_.look_up(revision, name)) return *file;
    fail("{} is not a folder, and {} has no {} for it at revision {}; name a repository that has one",
         repo_.id().repo, repo_.settings().endpoint, name, repo_.id().revision);
  }

  std::string config_;
  std::string weights_;
};

}  // namespace

std::unique_ptr<Source> safetensors_in(HubRepo& repo, Hub::Weights weights) {
  return std::make_unique<SafetensorsSource>(repo, weights);
}

std::unique_ptr<Source> gguf_in(HubRepo& repo, const std::string& quant, Hub::Weights weights) {
  return std::make_unique<GgufSource>(repo, quant, weights != Hub::Weights::kNone);
}

std::unique_ptr<Source> files_in(HubRepo& repo, const std::string& config, const std::string& weights) {
  return std::make_unique<NamedFilesSource>(repo, config, weights);
}

}  // namespace forerun
