#include "engine/loading.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/hub.h"
#include "io/model_files.h"
#include "model/adapter.h"

namespace forerun {
namespace {

auto reporter_of(const EngineOptions& options) {
  return [&options](const DownloadProgress& progress) {
    if (options.on_download) options.on_download(progress.file, progress.done, progress.total);
  };
}

std::filesystem::path fetch_adapter(const EngineOptions& options) {
  return resolve_files(options.lora, {kAdapterConfigFile, kAdapterWeightsFile},
                       {.on_progress = reporter_of(options)});
}

}  // namespace

Notify notifier_of(const EngineOptions& options) {
  return options.on_notice ? options.on_notice : [](const std::string&) {};
}

std::filesystem::path fetch(const std::string& name, const EngineOptions& options, bool with_weights,
                            bool or_torch_archive) {
  return resolve_model(name, {with_weights, reporter_of(options), or_torch_archive});
}

std::unique_ptr<Tensors> with_adapter(std::unique_ptr<Tensors> tensors, const EngineOptions& options,
                                      const Notify& notify) {
  if (options.lora.empty()) return tensors;
  return merge_adapter(std::move(tensors), fetch_adapter(options), notify);
}

std::string describe_adapter(const EngineOptions& options) {
  return options.lora.empty() ? "" : " with the adapter " + adapter_fingerprint(fetch_adapter(options));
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
