#include "io/hub.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/fail.h"
#include "io/files.h"
#include "io/gguf/file.h"
#include "io/gguf/names.h"
#include "io/hub_repo.h"
#include "io/hub_sources.h"
#include "io/torch_archive.h"

namespace forerun {
namespace {

class LocalSource final : public Source {
 public:
  explicit LocalSource(fs::path path) : path_(std::move(path)) {}

  std::string commit() override { return ""; }
  bool is_complete() override { return true; }
  fs::path configs() override { return path_; }
  fs::path headers() override { return path_; }
  fs::path complete() override { return path_; }

  // The names are paths. Repositories keep a split model in a folder that is named only for its quantisation,
  // and the mmproj files one level up.
  Neighbours neighbours() override {
    Neighbours near;
    const fs::path folder = fs::absolute(path_).lexically_normal().parent_path();
    add_files(path_.has_parent_path() ? path_.parent_path() : ".", near.names);
    if (gguf::mmprojs_among(near.names).empty() && gguf::model_words(folder.filename()).empty())
      add_files(folder.parent_path(), near.names);
    return near;
  }

 private:
  static void add_files(const fs::path& folder, std::vector<std::string>& paths) {
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
      if (std::error_code unread; entry->is_regular_file(unread)) paths.push_back(entry->path());
    }
  }

  fs::path path_;
};

// Picks the model in a folder. Safetensors or PyTorch weights win over GGUF, and GGUF models over drafters.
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

Hub::Hub(Notify notify, OnProgress on_progress)
    : session_(std::make_unique<HubSession>(std::move(notify), std::move(on_progress))) {}

Hub::~Hub() = default;

std::unique_ptr<Source> Hub::open_files(const std::string& name, const std::string& config,
                                        const std::string& weights) {
  std::error_code error;
  if (fs::is_directory(name, error)) return std::make_unique<LocalSource>(name);
  const std::optional<HubId> id = parse_hub_id(name);
  if (!id || fs::exists(name, error))
    fail("\"{}\" is not a folder; name the one that holds {}, or a hub id as owner/name", name, config);
  return files_in(repo_of(*id), config, weights);
}

std::unique_ptr<Source> Hub::open_model(const std::string& model, Weights weights) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) return std::make_unique<LocalSource>(model_in(model));
  if (gguf::is_file(model)) return std::make_unique<LocalSource>(model);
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
  return id->quant.empty() ? safetensors_in(repo_of(*id), weights)
                           : gguf_in(repo_of(*id), id->quant, weights);
}

void Hub::attempt(const std::function<void()>& work) {
  for (;;) {
    try {
      return work();
    } catch (const Error& error) {
      if (!drop_suspect(error.what())) throw;
    }
  }
}

bool Hub::has_updates() const { return std::ranges::any_of(repos_, &HubRepo::is_updating); }

// Most errors name a file, and so its repository. Otherwise, blame the repository that was used last.
bool Hub::drop_suspect(const std::string& error) {
  if (!has_updates()) return false;
  const auto suspicion = [&](const std::unique_ptr<HubRepo>& repo) {
    return std::tuple(repo->is_updating(), repo->is_named_in(error), repo->last_use());
  };
  (*std::ranges::max_element(repos_, {}, suspicion))->drop_update(error);
  return true;
}

void Hub::drop_updates(const std::string& reason) {
  for (const std::unique_ptr<HubRepo>& repo : repos_) {
    if (repo->is_updating()) repo->drop_update(reason);
  }
}

void Hub::move_refs() {
  for (const std::unique_ptr<HubRepo>& repo : repos_) repo->move_ref();
}

HubRepo& Hub::repo_of(const HubId& id) {
  for (const std::unique_ptr<HubRepo>& repo : repos_) {
    if (repo->id().repo == id.repo && repo->id().revision == id.revision) return *repo;
  }
  return *repos_.emplace_back(std::make_unique<HubRepo>(*session_, HubId{id.repo, id.revision}));
}

}  // namespace forerun
