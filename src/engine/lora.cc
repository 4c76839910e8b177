#include <utility>

#include "engine/loading.h"
#include "io/hub.h"
#include "model/adapter.h"

namespace forerun {
namespace {

std::filesystem::path fetch_adapter(const EngineOptions& options) {
  const auto report = [&](const DownloadProgress& progress) {
    if (options.on_download) options.on_download(progress.file, progress.done, progress.total);
  };
  return resolve_files(options.lora, {kAdapterConfigFile, kAdapterWeightsFile}, {.on_progress = report});
}

}  // namespace

std::unique_ptr<Tensors> with_adapter(std::unique_ptr<Tensors> tensors, const EngineOptions& options,
                                      const Notify& notify) {
  if (options.lora.empty()) return tensors;
  return merge_adapter(std::move(tensors), fetch_adapter(options), notify);
}

std::string describe_adapter(const EngineOptions& options) {
  return options.lora.empty() ? "" : " with the adapter " + adapter_fingerprint(fetch_adapter(options));
}

}  // namespace forerun
