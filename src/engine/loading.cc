#include "engine/loading.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/hub.h"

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
    const std::filesystem::path config = folder / "config.json";
    if (!is_present(config))
      fail("{} has no config.json; name the folder of a Hugging Face model", folder.string());
    return ModelFolder{folder, read_model_config(read_json(config), config.string())};
  };
  ModelFolder folder = describe(fetch(options.model, options, false));
  if (!with_weights) return folder;
  const std::filesystem::path complete = fetch(options.model, options, true);
  return complete == folder.path ? folder : describe(complete);
}

}  // namespace forerun
