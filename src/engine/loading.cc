#include "engine/loading.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/hub.h"
#include "io/model_files.h"

namespace forerun {

Notify notifier_of(const EngineOptions& options) {
  return options.on_notice ? options.on_notice : [](const std::string&) {};
}

std::filesystem::path fetch(const std::string& name, const EngineOptions& options, bool with_weights,
                            bool or_torch_archive) {
  const auto report = [&](const DownloadProgress& progress) {
    if (options.on_download) options.on_download(progress.file, progress.done, progress.total);
  };
  return resolve_model(name, {with_weights, report, or_torch_archive});
}

ModelFolder open_model_folder(const EngineOptions& options, bool with_weights) {
  const auto describe = [](const std::filesystem::path& folder) {
    const ModelFiles files(folder);
    if (!files.has("config.json"))
      fail("{} has no config.json; name the folder of a Hugging Face model, or a GGUF file", folder.string());
    return ModelFolder{folder, read_model_config(files.json("config.json"), files.source("config.json"))};
  };
  ModelFolder folder = describe(fetch(options.model, options, false));
  if (!with_weights) return folder;
  const std::filesystem::path complete = fetch(options.model, options, true);
  return complete == folder.path ? folder : describe(complete);
}

}  // namespace forerun
