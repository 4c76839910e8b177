#include "load/loading.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/thread_pool.h"
#include "load/model_text.h"
#include "io/model_files.h"
#include "checkpoint/adapter.h"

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

void check_prompt_form(const ModelText& text, const EngineOptions& options) {
  if (options.prompt_form != PromptForm::kAny) text.need_tokenizer();
  if (options.prompt_form == PromptForm::kChat && !text.has_chat_template())
    fail("the model has no chat template; use --raw, or a model that was tuned for chat");
}

ModelFolder open_model_folder(const std::filesystem::path& path) {
  const ModelFiles files(path);
  if (!files.has("config.json"))
    fail("{} has no config.json; name the folder of a Hugging Face model, or a GGUF file", path.string());
  return {path, read_model_config(files.json("config.json"), files.source("config.json"))};
}

}  // namespace forerun
