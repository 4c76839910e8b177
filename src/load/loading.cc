#include "load/loading.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/thread_pool.h"
#include "checkpoint/adapter.h"
#include "io/model_files.h"
#include "models/registry.h"

namespace forerun {

Notify notifier_of(const EngineOptions& options) {
  return options.on_notice ? options.on_notice : [](const std::string&) {};
}

std::unique_ptr<Tensors> with_adapter(std::unique_ptr<Tensors> tensors, const EngineOptions& options,
                                      const Notify& notify) {
  if (options.lora.empty()) return tensors;
  return apply_adapter(std::move(tensors), options.lora, notify, options.threads.value_or(usable_cores()));
}

std::string describe_adapter(const EngineOptions& options) {
  return options.lora.empty() ? "" : " with the adapter " + adapter_fingerprint(options.lora);
}

ModelFolder open_model_folder(const std::filesystem::path& path) {
  const ModelFiles files(path);
  if (!files.has("config.json"))
    fail("{} has no config.json; name the folder of a Hugging Face model, or a GGUF file", path.string());
  return {path, read_decoder_spec(files.json("config.json"), files.source("config.json"))};
}

}  // namespace forerun
