#include "engine/vllm_options.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/files.h"

namespace forerun {

// A drafter's tensors tell its method, so the method matters only where there is no drafter.
void read_speculative_config(const Json& config, const std::string& name, EngineOptions& options) {
  if (!config.is_object()) fail("{} is {}, but must be a JSON object", name, quote(config));
  const Fields fields(config, name + ": ");
  const std::string method = fields.text("method").value_or("");
  const std::string model = fields.text("model").value_or("");
  if (method.starts_with("ngram") || method == "suffix" || model == "ngram" || model == "[ngram]") {
    options.draft = "lookup";
  } else if (!model.empty()) {
    options.draft = model;
  } else if (method.ends_with("mtp")) {
    options.draft = "mtp";
  } else if (!method.empty()) {
    fields.refuse("model", fmt::format("the folder or hub id of the {} drafter", method));
  }
  options.draft_tokens = fields.integer("num_speculative_tokens");
  for (const auto& [key, value] : config.items()) {
    if (key != "method" && key != "model" && key != "num_speculative_tokens")
      options.on_notice(fmt::format("{}: {} is ignored, since the engine chooses that itself", name, key));
  }
}

std::string read_chat_template(const std::string& given) {
  return given.find("{{") != std::string::npos ? given : read_file(given);
}

}  // namespace forerun
